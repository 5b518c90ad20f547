"""Curves and aggregate scores of many runs, from their logs and manifests alone. Start at `command.py`."""
