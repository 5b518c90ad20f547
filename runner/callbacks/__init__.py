"""Code that watches a run: the user's callbacks, and the experiment trackers."""
