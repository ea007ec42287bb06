"""Moved to `clipsieve.readers.benchmarks.named`."""

from clipsieve.readers.benchmarks.named import named_benchmarks

__all__ = ["named_benchmarks"]
