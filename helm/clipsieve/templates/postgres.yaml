{{- if or .Values.airflow.enabled .Values.mlflow.enabled }}
{{ include "clipsieve.claim" (list . "postgres" .Values.postgres) }}
---
{{ include "clipsieve.service" (list . "postgres" 5432) }}
---
{{ include "clipsieve.deploymentHead" (list . "postgres") }}
    spec:
      {{- include "clipsieve.pod" (list . 999) | nindent 6 }}
      initContainers:
        # Each server gets a database and a role of its own. The superuser has no password, so no way in by network.
        - name: set-up
          {{- include "clipsieve.container" (list . "postgres") | nindent 10 }}
          command:
            - bash
            - -euc
            - |
              if [[ ! -d $PGDATA ]]; then
                rm -rf "$PGDATA.new"
                initdb --pgdata "$PGDATA.new" --encoding UTF8 --auth-local trust --auth-host scram-sha-256
                echo "host sameuser all all scram-sha-256" >>"$PGDATA.new/pg_hba.conf"
                mv "$PGDATA.new" "$PGDATA"
              fi
              chmod 700 "$PGDATA"
              rm -f "$PGDATA/postmaster.pid" # left by a pod that was killed
              pg_ctl start --wait --timeout 3600 --options "-c listen_addresses= -k /tmp"
              for name in airflow mlflow; do
                psql --host /tmp --set ON_ERROR_STOP=1 <<SQL
              \getenv password ${name^^}_PASSWORD
              SELECT 'CREATE ROLE $name LOGIN', 'CREATE DATABASE $name OWNER $name'
              WHERE NOT EXISTS (SELECT FROM pg_database WHERE datname = '$name') \gexec
              ALTER ROLE $name PASSWORD :'password';
              SQL
              done
              pg_ctl stop --wait
          env:
            - {name: PGDATA, value: /data/postgres}
            {{- include "clipsieve.secretEnv" (list . (dict "AIRFLOW_PASSWORD" "airflow-db-password" "MLFLOW_PASSWORD" "mlflow-db-password")) | trim | nindent 12 }}
          volumeMounts: [{name: data, mountPath: /data}]
      containers:
        - name: postgres
          {{- include "clipsieve.container" (list . "postgres") | nindent 10 }}
          command: [postgres, -D, /data/postgres, -k, /tmp, -h, {{ include "clipsieve.bind" . | quote }}]
          readinessProbe:
            exec: {command: [pg_isready, --host, /tmp]}
            timeoutSeconds: 10
          livenessProbe:
            exec: {command: [pg_isready, --host, /tmp]}
            periodSeconds: 30
            timeoutSeconds: 20
            failureThreshold: 10
          lifecycle:
            preStop: # on SIGTERM it would wait for the servers to hang up
              exec: {command: [pg_ctl, stop, -D, /data/postgres, --mode, fast]}
          resources: {{ toJson .Values.postgres.resources }}
          volumeMounts: [{name: data, mountPath: /data}]
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: {{ .Release.Name }}-postgres}
{{- end }}
