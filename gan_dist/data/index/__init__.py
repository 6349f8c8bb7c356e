"""Where each file's bytes are: on which disk or store, and at what offset of which container."""
