"""A saved run in each of the formats that are written to files."""
