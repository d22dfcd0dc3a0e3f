"""The pytest plugin: a verdict for each test, and tests that run on several ranks."""
