"""Environments: found by id, stepped together, and resumed in mid-episode by replaying a journal."""
