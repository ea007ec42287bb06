"""Compare two models' stored predictions."""

from clipsieve.evaluation.bootstrap import compare_predictions

__all__ = ["compare_predictions"]
