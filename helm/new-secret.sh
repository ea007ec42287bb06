#!/usr/bin/env bash
# Creates the Secret that the chart needs, with random passwords, or adds those that it lacks. It changes none.
#
#   new-secret.sh NAME [PERSON...] [KUBECTL OPTION...]    PERSON: each of airflow.users and airflow.approvers
set -euo pipefail
name=${1:?usage: $0 NAME [PERSON...] [KUBECTL OPTION...]}
shift
keys=(airflow-{admin-password,db-password,secret-key,jwt-secret,fernet-key})
keys+=(mlflow-{admin-password,task-password,reader-password,db-password,secret-key})
while [[ $# -gt 0 && $1 != -* ]]; do
  [[ $1 =~ ^[a-z0-9][a-z0-9._-]*$ ]] || { echo "$0: $1 is no user name; use a-z, 0-9 and ._-" >&2; exit 2; }
  keys+=("airflow-user-$1")
  shift
done

random() {
  case $1 in
    airflow-jwt-secret) openssl rand -hex 64 ;;
    airflow-fernet-key) openssl rand -base64 32 | tr -- +/ -_ ;;
    *) openssl rand -hex 16 ;;
  esac
}

# shellcheck disable=SC2016
present=$(kubectl get secret "$name" --ignore-not-found -o 'go-template=keys: {{range $key, $_ := .data}}{{$key}} {{end}}' "$@")
added=$(for key in $(printf '%s\n' "${keys[@]}" | sort -u); do [[ $present == *" $key "* ]] || echo "$key=$(random "$key")"; done)
if [[ -z $present ]]; then
  kubectl create secret generic "$name" --from-env-file /dev/stdin "$@" <<<"$added"
else
  kubectl patch secret "$name" --patch-file /dev/stdin "$@" <<<"stringData: {$(sed -E 's/=(.*)/: "\1",/' <<<"$added")}"
fi
