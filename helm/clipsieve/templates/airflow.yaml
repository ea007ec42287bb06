{{- define "clipsieve.airflowContainer" -}}
{{ include "clipsieve.container" (list . "airflow") }}
resources: {{ toJson .Values.airflow.resources }}
env:
  {{- $accounts := list "admin:admin" }}
  {{- range .Values.airflow.users }}{{ $accounts = append $accounts (print . ":user") }}{{ end }}
  {{- range .Values.airflow.approvers }}{{ $accounts = append $accounts (print . ":viewer") }}{{ end }}
  {{- $options := dict
    "API__BASE_URL" .Values.airflow.url
    "API__HOST" (include "clipsieve.bind" .)
    "CORE__AUTH_MANAGER" "clipsieve.orchestration.airflow.roles.SeparateApprovers"
    "CORE__EXECUTION_API_SERVER_URL" (printf "http://127.0.0.1:8080%s/execution/" (urlParse .Values.airflow.url).path)
    "CORE__HOSTNAME_CALLABLE" "socket.gethostname"
    "CORE__MAX_ACTIVE_TASKS_PER_DAG" .Values.airflow.parallelism
    "CORE__PARALLELISM" .Values.airflow.parallelism
    "CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE" "/airflow/passwords.json"
    "CORE__SIMPLE_AUTH_MANAGER_USERS" (join "," $accounts)
    "DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL" 3600
    "DATABASE__SQL_ALCHEMY_CONN" (printf "postgresql+psycopg://airflow@%s/airflow" (include "clipsieve.host" (list . "postgres")))
    "SCHEDULER__ENABLE_HEALTH_CHECK" "True"
    "SCHEDULER__SCHEDULER_HEALTH_CHECK_SERVER_HOST" (include "clipsieve.bind" .)
    "WORKERS__EXECUTION_API_TIMEOUT" 120 }}
  {{- $env := dict "AIRFLOW_HOME" "/airflow" "CLIPSIEVE_DEPLOYMENT" "/etc/clipsieve/deployment.yaml" }}
  {{- range $name, $value := $options }}{{ $_ := set $env (print "AIRFLOW__" $name) $value }}{{ end }}
  {{- range $name, $value := mergeOverwrite $env .Values.airflow.env }}
  - {name: {{ quote $name }}, value: {{ quote $value }}}
  {{- end }}
  {{- include "clipsieve.secretEnv" (list . (dict
    "PGPASSWORD" "airflow-db-password"
    "AIRFLOW__API_AUTH__JWT_SECRET" "airflow-jwt-secret"
    "AIRFLOW__API__SECRET_KEY" "airflow-secret-key"
    "AIRFLOW__CORE__FERNET_KEY" "airflow-fernet-key")) | trim | nindent 2 }}
{{- end }}

{{- define "clipsieve.airflowMounts" -}}
volumeMounts:
  - {name: home, mountPath: /airflow}
  - {name: logs, mountPath: /airflow/logs}
  - {name: deployment, mountPath: /etc/clipsieve}
{{- end }}

{{- if .Values.airflow.enabled }}
{{ include "clipsieve.claim" (list . "airflow" .Values.airflow) }}
---
{{ include "clipsieve.service" (list . "airflow" 8080) }}
---
{{ include "clipsieve.deploymentHead" (list . "airflow") }}
      annotations:
        checksum/deployment: {{ include "clipsieve.deploymentFile" . | sha256sum }}
    spec:
      {{- include "clipsieve.pod" (list . 1000) | nindent 6 }}
      serviceAccountName: {{ .Release.Name }}-airflow
      initContainers:
        {{- include "clipsieve.waitForPostgres" . | nindent 8 }}
        - name: migrate
          {{- include "clipsieve.airflowContainer" . | nindent 10 }}
          command:
            - sh
            - -euc
            - |
              cd /passwords
              python -c 'import json, sys; print(json.dumps({user: open(user).read() for user in sys.argv[1:]}))' * >/airflow/passwords.json
              airflow db migrate
          {{- include "clipsieve.airflowMounts" . | nindent 10 }}
            - {name: passwords, mountPath: /passwords}
      containers:
        - name: api-server
          {{- include "clipsieve.airflowContainer" . | nindent 10 }}
          args: [api-server]
          {{- include "clipsieve.httpProbes" (list . 8080 (print (urlParse .Values.airflow.url).path "/api/v2/version")) | nindent 10 }}
          {{- include "clipsieve.airflowMounts" . | nindent 10 }}
        {{- range $name, $job := dict "dag-processor" "DagProcessorJob" "triggerer" "TriggererJob" }}
        - name: {{ $name }}
          {{- include "clipsieve.airflowContainer" $ | nindent 10 }}
          args: [{{ $name }}{{ if eq $name "triggerer" }}, --skip-serve-logs{{ end }}]
          livenessProbe:
            exec: {command: [airflow, jobs, check, --job-type, {{ $job }}, --local]}
            initialDelaySeconds: 300
            periodSeconds: 300
            timeoutSeconds: 120
          {{- include "clipsieve.airflowMounts" $ | nindent 10 }}
        {{- end }}
        - name: scheduler
          {{- include "clipsieve.airflowContainer" . | nindent 10 }}
          # A task that starts before the API server listens would lose a try.
          command: [catatonit, --, bash, -c]
          args: ["until (: </dev/tcp/127.0.0.1/8080) 2>/dev/null; do sleep 1; done; exec airflow scheduler --skip-serve-logs"]
          {{- include "clipsieve.httpProbes" (list . 8974 "/health") | nindent 10 }}
          {{- include "clipsieve.airflowMounts" . | nindent 10 }}
            # Only the scheduler starts pods, so only it can speak to Kubernetes.
            - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
      volumes:
        - name: home
          emptyDir: {}
        - name: logs
          persistentVolumeClaim: {claimName: {{ .Release.Name }}-airflow}
        - name: deployment
          configMap: {name: {{ .Release.Name }}-deployment}
        - name: passwords
          secret:
            secretName: {{ quote .Values.secret }}
            items:
              - {key: airflow-admin-password, path: admin}
              {{- range concat .Values.airflow.users .Values.airflow.approvers }}
              - {key: airflow-user-{{ . }}, path: {{ quote . }}}
              {{- end }}
        - name: token
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap: {name: kube-root-ca.crt}
{{- end }}
