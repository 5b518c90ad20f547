"""The walk, in this process."""
