"""The generated scene and the end-to-end demo."""
