"""Reads the TensorFlow checkpoints and replays of Dopamine and its Hanabi fork. Start at importer.py."""
