"""Moved to `clipsieve.readers.formats.parquet`."""

from clipsieve.readers.formats.parquet import ParquetShard

__all__ = ["ParquetShard"]
