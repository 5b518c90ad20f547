"""Errors, the terminal, the disk, signals and the machine. It knows nothing of learning."""
