"""Measurement of render quality and of model accuracy on a protected scene."""
