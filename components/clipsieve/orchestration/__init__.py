"""The graph rendered for Airflow and Kubeflow. Their tasks call `clipsieve plan`, then `clipsieve stage`."""
