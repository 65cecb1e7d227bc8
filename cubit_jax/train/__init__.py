"""The step, the optimizer, the mesh, checkpoints, metrics and the loop."""
