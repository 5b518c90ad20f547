"""All that the runner knows of each numeric framework. Start at `Backend` in base.py."""
