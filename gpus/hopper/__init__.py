"""Internal: plans for NVIDIA Hopper."""
