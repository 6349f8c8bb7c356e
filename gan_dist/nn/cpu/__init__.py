"""Faster CPU implementations of convolution and normalisation. Each matches the plain op up to rounding."""
