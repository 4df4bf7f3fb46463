"""Parallel, resumable embedding and verification of many files, on local cores or on a cluster."""
