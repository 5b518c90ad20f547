"""One run, from the request to the exit. Start at `take_step` in loop.py."""
