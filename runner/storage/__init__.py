"""A run's folder. `SavedRun` is its one reader, and `RunFolder` its one writer. `layout.py` says what lies where."""
