"""The records and their version, declared once for the ranks and for devcheck. Standard library only."""
