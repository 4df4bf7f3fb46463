"""Splat formats and containers: the support matrix, speed versus splat-transform, memory, and a browser check."""
