"""Robustness, quality and speed of the radiance watermark."""
