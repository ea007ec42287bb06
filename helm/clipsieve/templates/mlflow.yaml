{{- if .Values.mlflow.enabled }}
{{- $database := printf "postgresql+psycopg2://mlflow@%s/mlflow" (include "clipsieve.host" (list . "postgres")) }}
{{- $public := urlParse .Values.mlflow.url }}
{{- $service := printf "%s-mlflow" .Release.Name }}
{{ include "clipsieve.claim" (list . "mlflow" .Values.mlflow) }}
---
{{ include "clipsieve.service" (list . "mlflow" 5000) }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "clipsieve.metadata" (list . "mlflow") | nindent 2 }}
data:
  auth.ini: |
    [mlflow]
    default_permission = READ
    database_uri = {{ $database }}
    admin_username = admin
    auth_cache_ttl_seconds = 60
---
{{ include "clipsieve.deploymentHead" (list . "mlflow") }}
    spec:
      {{- include "clipsieve.pod" (list . 1000) | nindent 6 }}
      initContainers:
        {{- include "clipsieve.waitForPostgres" . | nindent 8 }}
      containers:
        - name: mlflow
          {{- include "clipsieve.container" (list . "airflow") | nindent 10 }}
          command: [catatonit, -g, --, mlflow, server]
          args:
            - --app-name=basic-auth
            - --host={{ include "clipsieve.bind" . }}
            - --workers={{ .Values.mlflow.workers }}
            - --backend-store-uri={{ $database }}
            - --artifacts-destination=/artifacts
            - --allowed-hosts=localhost:*,127.0.0.1:*,{{ $service }}:5000,{{ $service }}.{{ .Release.Namespace }}.svc*,{{ $public.host }}
            - --cors-allowed-origins={{ $public.scheme }}://{{ $public.host }}
          env:
            - {name: MLFLOW_AUTH_CONFIG_PATH, value: /etc/mlflow/auth.ini}
            - {name: MLFLOW_SERVER_ENABLE_JOB_EXECUTION, value: "false"}
            {{- include "clipsieve.secretEnv" (list . (dict "PGPASSWORD" "mlflow-db-password" "MLFLOW_AUTH_ADMIN_PASSWORD" "mlflow-admin-password" "MLFLOW_FLASK_SERVER_SECRET_KEY" "mlflow-secret-key")) | trim | nindent 12 }}
          {{- include "clipsieve.httpProbes" (list . 5000 "/health") | nindent 10 }}
          resources: {{ toJson .Values.mlflow.resources }}
          volumeMounts:
            - {name: artifacts, mountPath: /artifacts}
            - {name: config, mountPath: /etc/mlflow}
      volumes:
        - name: artifacts
          persistentVolumeClaim: {claimName: {{ $service }}}
        - name: config
          configMap: {name: {{ $service }}}
---
{{ include "clipsieve.jobHead" (list . "accounts" 4) }}
      containers:
        - name: accounts
          {{- include "clipsieve.container" (list . "airflow") | nindent 10 }}
          command: [python, -m, clipsieve.orchestration.mlflow_accounts]
          args:
            - {{ include "clipsieve.mlflowUri" . }}
            {{- range $option, $names := dict "experiment" .Values.mlflow.experiments "model" .Values.mlflow.models }}
            {{- range $names }}
            - {{ printf "--%s=%s" $option . | replace "$" "$$" | quote }}
            {{- end }}
            {{- end }}
          env:
            - {name: MLFLOW_HTTP_REQUEST_MAX_RETRIES, value: "7"} # four minutes, for the server to start
            - {name: MLFLOW_TRACKING_USERNAME, value: admin}
            {{- include "clipsieve.secretEnv" (list . (dict "MLFLOW_TRACKING_PASSWORD" "mlflow-admin-password" "TASK_PASSWORD" "mlflow-task-password" "READER_PASSWORD" "mlflow-reader-password")) | trim | nindent 12 }}
{{- end }}
