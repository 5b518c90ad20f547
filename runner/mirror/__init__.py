"""A run's copy in object storage. Start at `manifest.py` for its layout, then `link.py`."""
