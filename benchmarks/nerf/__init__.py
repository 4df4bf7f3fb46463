"""Benchmarks of protection from image models, for NeRFs and Gaussian splats."""
