"""What happens around the loop's steps, on the chief: logs, previews, scores and checkpoints."""
