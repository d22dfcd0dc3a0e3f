"""The built-in scenarios, a folder each."""
