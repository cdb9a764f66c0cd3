"""Internal: stacks of experts on Hopper, through the main loops of the dense kernels."""
