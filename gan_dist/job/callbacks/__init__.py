"""The work around the loop's steps: logs, previews, scores and checkpoints."""
