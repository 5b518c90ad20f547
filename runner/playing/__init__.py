"""Uses a saved policy: loads it, scores it and exports it."""
