"""The layers that the agents' networks share."""
