"""Versions of subsets, in DVC and git."""
