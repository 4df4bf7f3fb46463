"""Targets for pretrained models: one module per kind of model, and one per library that loads them."""
