"""Stored features: writing, indexing and streaming them."""
