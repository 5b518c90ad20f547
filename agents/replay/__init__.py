"""Experience replay that keeps frames compressed and saves only what is new."""
