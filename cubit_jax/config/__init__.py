"""The schema of a run's settings, and the presets. It loads no JAX."""
