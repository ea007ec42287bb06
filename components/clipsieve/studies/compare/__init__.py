"""Selectors and budgets side by side: heads trained on each subset, judged on a held-out part of the target."""
