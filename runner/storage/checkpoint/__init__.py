"""Checkpoints on disk. docs/development.md describes the format."""
