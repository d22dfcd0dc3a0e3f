"""The files and folders that a rank uses, once it has joined its job."""

STAGE = "world"
