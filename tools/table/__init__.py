"""Internal: commands on tuning tables."""
