"""Moved to `clipsieve.readers.formats.stored`."""

from clipsieve.readers.formats.stored import StoredShard

__all__ = ["StoredShard"]
