"""The checks and benchmarks that the manual names."""
