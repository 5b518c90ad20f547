"""Environments of every family."""
