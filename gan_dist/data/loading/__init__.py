"""From a source to this rank's batches: through the cache, or streamed."""
