"""Which device a tensor is on, and the rules that this sets for each call."""
