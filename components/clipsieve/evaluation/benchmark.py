"""Moved to `clipsieve.readers.benchmarks.benchmark`."""

from clipsieve.readers.benchmarks.benchmark import Benchmark

__all__ = ["Benchmark"]
