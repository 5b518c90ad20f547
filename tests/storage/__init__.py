"""The run folder under faults."""
