"""A probe is a module with an `install` function. Its folder says when that is called."""
