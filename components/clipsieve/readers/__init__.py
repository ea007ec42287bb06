"""One reader for each format, for pools, targets and benchmarks alike."""
