"""`check`: the twin test, on any agent and environment."""
