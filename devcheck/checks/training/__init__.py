"""Jobs that succeed with a wrong model."""
