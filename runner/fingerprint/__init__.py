"""What a run depends on, how that differs between then and now, and whether it may go on."""
