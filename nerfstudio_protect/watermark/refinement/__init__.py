"""Progressive embedding: optimization of a marked scene against reference renders."""
