"""Videos of the game beside the policy's diagnostics. Start at `recorder.py`."""
