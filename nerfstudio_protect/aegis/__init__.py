"""AegisRF: fields that make a frozen NeRF useless to image models."""
