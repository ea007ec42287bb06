"""MLflow: runs, registered models, and the gate that promotes them."""
