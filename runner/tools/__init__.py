"""What only one command needs. No folder here imports another."""
