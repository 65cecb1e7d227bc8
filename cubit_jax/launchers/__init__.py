"""Starts a training job's workers, here or on a cluster, and starts them again when they fail."""
