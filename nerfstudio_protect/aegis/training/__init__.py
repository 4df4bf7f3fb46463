"""Differentiable scenes, adversarial objectives, and enforcement of the quality budget."""
