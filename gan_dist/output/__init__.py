"""What a run leaves behind and shows: checkpoints, logs, samples, progress and the report."""
