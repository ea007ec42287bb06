"""One module for each way in which a benchmark is laid out on disk. None of them imports torch."""
