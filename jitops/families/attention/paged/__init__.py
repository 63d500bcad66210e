"""Attention over a cache, for serving. An entry point has a file, so that a first call declares one op."""
