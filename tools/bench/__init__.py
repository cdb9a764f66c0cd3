"""Internal: the benchmark."""
