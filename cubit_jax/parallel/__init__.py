"""Processes, the device mesh, and every sharding rule."""
