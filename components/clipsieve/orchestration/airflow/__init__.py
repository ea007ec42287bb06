"""The Airflow DAGs. Parsing them imports neither torch nor MLflow."""
