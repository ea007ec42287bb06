"""Benchmarks on disk: the published ones, and the user's own. Scoring them is the job of `evaluation`."""
