"""Experiments that run the pipeline several times over: the demo, and comparisons of selectors and prototypes."""
