"""A copy of a run folder in object storage: its index, uploading it, and fetching it."""
