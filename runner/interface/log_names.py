"""The names that the log gives to its own values."""

# They say what a line is, and are no measurements.
LABELS = ("step", "kind", "time", "final")
SPEED = "time_steps_per_second"
