"""One run, from the request to the exit. Start at `launch.py`, then `loop.py` and `stepping.py`."""
