"""Moved to `clipsieve.readers.formats.webdataset`."""

from clipsieve.readers.formats.webdataset import TarShard

__all__ = ["TarShard"]
