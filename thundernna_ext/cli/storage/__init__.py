"""The output directory: locking, checkpoints and atomic publication."""
