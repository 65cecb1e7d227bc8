"""What is on disk: the run folder, checkpoints, the lease, the log, results and exports."""
