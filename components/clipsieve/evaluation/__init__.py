"""Zero-shot benchmarks: the suites, their layouts on disk, predictions, metrics and intervals."""
