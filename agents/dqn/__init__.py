"""DQN, C51 and Rainbow. Start at agent.py."""
