"""Where this project's own code lies."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
OWN_PACKAGES = ("runner", "agents")
