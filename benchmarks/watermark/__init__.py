"""Benchmarks of nerfstudio_protect.watermark."""
