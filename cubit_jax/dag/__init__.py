"""Causal structure learning, by a solver and by a fixed-weight transformer that executes the solver's update."""
