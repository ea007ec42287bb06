"""Experiments that run the pipeline several times over: the demo, and the comparisons of selectors and of prototypes."""
