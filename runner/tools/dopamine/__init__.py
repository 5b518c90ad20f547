"""Reads what Dopamine and its Hanabi fork leave behind: TensorFlow checkpoints, replays and gin files.

The shipped agents are known here only by what their checkpoints store too: gin names and the keys of their state.
"""
