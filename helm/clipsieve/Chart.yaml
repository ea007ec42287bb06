apiVersion: v2
name: clipsieve
description: Airflow and MLflow on PostgreSQL, with clipsieve's stages as GPU pods on a shared volume
version: 0.1.0
appVersion: 0.1.0
