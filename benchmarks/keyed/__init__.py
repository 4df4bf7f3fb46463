"""Benchmarks of the native watermark: python -m benchmarks.keyed --help"""
