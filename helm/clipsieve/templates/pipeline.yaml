{{- define "clipsieve.deploymentFile" -}}
{{- $uri := .Values.mlflow.existingUri }}
{{- $env := dict "HF_HOME" "/shared/huggingface" "DVC_SITE_CACHE_DIR" "/tmp/dvc" }}
{{- $secrets := dict }}
{{- if .Values.mlflow.enabled }}
{{- $uri = include "clipsieve.mlflowUri" . }}
{{- $_ := set $env "MLFLOW_TRACKING_USERNAME" "clipsieve" }}
{{- $_ := set $secrets "MLFLOW_TRACKING_PASSWORD" (dict "name" .Values.secret "key" "mlflow-task-password") }}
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
{{- with .Values.airflow.approvers }}{{ $_ := set $file "approvers" . }}{{ end }}
{{- mergeOverwrite $file (deepCopy .Values.pipeline) | toYaml }}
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
{{ include "clipsieve.jobHead" (list . "init" 2) }}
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
