shared:
  existingClaim: datasets
airflow:
  enabled: false
  existingServiceAccount: {name: worker, namespace: airflow}
mlflow:
  enabled: false
  url: https://mlflow.example.org
  existingUri: https://mlflow.example.org
