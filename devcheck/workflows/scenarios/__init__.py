"""`devcheck list` and `devcheck run`."""
