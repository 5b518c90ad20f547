"""Makes code that owns its loop resumable: a script, or stable-baselines3. Start at `script.py`, then `loop.py`."""
