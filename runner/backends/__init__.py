"""All that the runner knows of each numeric framework."""
