"""Benchmarks of protection from 3D detectors."""
