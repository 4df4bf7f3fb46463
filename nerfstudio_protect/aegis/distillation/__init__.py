"""Distillation of a protected field into an upstream nerfstudio model."""
