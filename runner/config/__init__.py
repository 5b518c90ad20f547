"""Gin configs: read from files as plain data, bound, and listed again with their defaults."""
