"""Perturbation and Sensitivity Fields around a frozen nerfstudio field."""
