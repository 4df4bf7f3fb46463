"""A compact 3D detector that substitutes for NeRF-RPN, and its synthetic training data."""
