"""Moved to `clipsieve.readers.benchmarks.named`."""

from clipsieve.readers.benchmarks.named import folder_of, open_published

__all__ = ["folder_of", "open_published"]
