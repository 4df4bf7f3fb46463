"""Gaussian splats: the type, its file formats, edits and rendering."""
