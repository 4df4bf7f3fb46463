"""Benchmarks of nerfstudio_protect.splats."""
