"""`import`: a run from the TensorFlow checkpoint and replay of Dopamine or its Hanabi fork. Start at `command.py`."""
