"""Internal: the tuner."""
