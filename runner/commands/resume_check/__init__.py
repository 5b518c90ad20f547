"""`check`: compares a resumed run with an unbroken one, for any agent and environment."""
