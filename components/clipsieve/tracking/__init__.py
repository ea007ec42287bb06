"""Records of runs, subsets and models in MLflow and DVC."""
