"""What a run reports: metrics.jsonl, TensorBoard's event files, and progress on the terminal."""
