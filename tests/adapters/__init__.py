"""Code that owns its loop."""
