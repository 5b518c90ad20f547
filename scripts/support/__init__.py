"""What the scripts import or start."""
