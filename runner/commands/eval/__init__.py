"""`eval`, with its video. Start at `command.py`."""
