"""Benchmarks of splatfacto-ngsmarker and of `bake --key`."""
