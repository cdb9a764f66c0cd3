"""Internal: Triton sources for gfx950, built ahead of time."""
