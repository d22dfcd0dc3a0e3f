"""A module for each framework. See definition.py for what it can say."""
