"""Internal: what an inference server builds on the calls: layers, checkpoints and plugins."""
