"""Moved to `clipsieve.readers.benchmarks.published`."""

from clipsieve.readers.benchmarks.published import folder_of, open_published

__all__ = ["folder_of", "open_published"]
