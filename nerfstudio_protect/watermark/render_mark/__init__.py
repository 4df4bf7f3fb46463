"""The render mark: a color-histogram watermark that is detected in images without the original."""
