"""How ranks have failed, and which failure follows from which."""
