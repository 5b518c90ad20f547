"""Experience replay that keeps frames compressed and saves only what is new.

Its gin names are in the module "agents", as in `agents.Replay.capacity`.
"""
