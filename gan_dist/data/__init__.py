"""From the user's files to batches: sources, decoding, the cache and the sampler. Needs no TensorFlow."""
