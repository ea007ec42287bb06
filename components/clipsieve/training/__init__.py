"""Continued pre-training: one loop and one loss for every scope, on one process or many."""
