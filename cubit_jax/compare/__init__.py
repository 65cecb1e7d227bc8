"""Groups of runs, intervals, plots and reports. It only reads files, and loads no JAX."""
