#!/usr/bin/env bash
# Creates the Secret that the chart needs, with random passwords: new-secret.sh NAME [KUBECTL OPTION...]
set -euo pipefail
name=${1:?usage: $0 NAME [KUBECTL OPTION...]}

passwords=$(
  for key in airflow-{admin-password,db-password,secret-key} mlflow-{admin-password,db-password,secret-key}; do
    echo "$key=$(openssl rand -hex 16)"
  done
  echo "airflow-jwt-secret=$(openssl rand -hex 64)"
  echo "airflow-fernet-key=$(openssl rand -base64 32 | tr -- +/ -_)"
)
kubectl create secret generic "$name" --from-env-file /dev/stdin "${@:2}" <<<"$passwords"
