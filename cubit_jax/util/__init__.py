"""What every package needs: errors, paths, progress and signals. It loads no JAX."""
