"""Internal: plans for AMD gfx950."""
