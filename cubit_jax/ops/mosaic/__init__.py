"""The back end of fused kernels for Hopper GPUs. See docs/hopper.md."""
