"""The shipped agents and their parts."""
