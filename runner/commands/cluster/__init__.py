"""The commands for many runs: `sweep.py`, `status.py` and `prune.py`."""
