"""The native watermark: quantization index modulation on a keyed lattice, over a spread-spectrum layer."""
