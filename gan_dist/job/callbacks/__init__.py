"""The work that rank 0 does around the loop's steps: logs, previews, scores and checkpoints."""
