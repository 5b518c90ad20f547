"""Runs that are mirrored to a folder or to object storage."""
