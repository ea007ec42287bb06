{{- define "clipsieve.deploymentFile" -}}
{{- $uri := .Values.mlflow.existingUri }}
{{- $env := dict "HF_HOME" "/shared/huggingface" "DVC_SITE_CACHE_DIR" "/tmp/dvc" }}
{{- $secrets := dict }}
{{- if .Values.mlflow.enabled }}
{{- $uri = printf "http://%s:5000" (include "clipsieve.host" (list . "mlflow")) }}
{{- $_ := set $env "MLFLOW_TRACKING_USERNAME" "admin" }}
{{- $_ := set $secrets "MLFLOW_TRACKING_PASSWORD" (dict "name" .Values.secret "key" "mlflow-admin-password") }}
{{- end }}
{{- $fixed := dict
  "workdir" "/shared/work"
  "version.repository" "/shared/repository"
  "tracking.uri" (required "with mlflow.enabled=false, set mlflow.existingUri" $uri)
  "tracking.ui_url" .Values.mlflow.url }}
{{- $pods := dict
  "image" .Values.images.component
  "pull_policy" .Values.images.pullPolicy
  "pull_secrets" .Values.images.pullSecrets
  "namespace" .Release.Namespace
  "service_account" (print .Release.Name "-task")
  "host_network" .Values.hostNetwork
  "volumes" (dict (include "clipsieve.sharedClaim" .) "/shared")
  "env" $env
  "secrets" $secrets }}
{{- $file := dict "format" 1 "runner" "kubernetes" "directory" "/shared" "fixed" $fixed "pods" $pods }}
{{- mergeOverwrite $file (deepCopy .Values.pipeline) | toYaml }}
{{- end }}

{{- if or .Values.airflow.enabled .Values.mlflow.enabled }}
{{- $_ := required "set `secret` to the name of the Secret with the passwords; helm/new-secret.sh makes one" .Values.secret }}
{{- end }}
{{- if and .Values.airflow.enabled (gt (int .Values.pipeline.train_nodes) (int .Values.airflow.parallelism)) }}
{{- fail "all training nodes run at once: raise airflow.parallelism to pipeline.train_nodes or more" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "clipsieve.metadata" (list . "deployment") | nindent 2 }}
data:
  deployment.yaml: |
    {{- include "clipsieve.deploymentFile" . | nindent 4 }}
{{- if not .Values.shared.existingClaim }}
---
{{ include "clipsieve.claim" (list . "shared" .Values.shared) }}
{{- end }}
---
# Not a hook: a claim that binds to its first user would keep `helm install --wait` from ever running it.
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "clipsieve.metadata" (list . (print "init-" .Release.Revision)) | nindent 2 }}
spec:
  backoffLimit: 2
  template:
    spec:
      {{- include "clipsieve.pod" (list . 1000) | nindent 6 }}
      restartPolicy: Never
      containers:
        - name: init
          {{- include "clipsieve.container" (list . "component") | nindent 10 }}
          args:
            - init
            - /shared/repository
            {{- range $option, $value := .Values.dvc }}
            {{- if $value }}
            - {{ printf "--%s=%s" $option $value | quote }}
            {{- end }}
            {{- end }}
          env: [{name: DVC_SITE_CACHE_DIR, value: /tmp/dvc}]
          volumeMounts: [{name: shared, mountPath: /shared}]
      volumes:
        - name: shared
          persistentVolumeClaim: {claimName: {{ include "clipsieve.sharedClaim" . | quote }}}
