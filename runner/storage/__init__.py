"""The run folder: checkpoints, the metrics log, the lock, and notes on how the last start ended."""
