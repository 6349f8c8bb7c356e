"""Where a run's results are kept: its folder, checkpoints and logs, its backup, and published weights."""
