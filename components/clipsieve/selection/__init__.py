"""Hygiene, scores and selectors over stored features: what streams the pool through `methods`."""
