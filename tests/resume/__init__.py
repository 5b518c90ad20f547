"""Stopping, resuming, refusing and forking."""
