{{- if not (hasKey .Values.mlflow "models") }}
{{- fail "--reuse-values leaves out the defaults that this chart has gained; use --reset-then-reuse-values" }}
{{- end }}
{{- $people := concat .Values.airflow.users .Values.airflow.approvers }}
{{- if or .Values.airflow.enabled .Values.mlflow.enabled }}
{{- $name := required "set `secret` to the name of the Secret with the passwords; helm/new-secret.sh makes one" .Values.secret }}
{{- $keys := ternary (list "mlflow-task-password" "mlflow-reader-password") list .Values.mlflow.enabled }}
{{- range $people }}{{ $keys = append $keys (print "airflow-user-" .) }}{{ end }}
{{- /* An upgrade stops here, before any pod is replaced by one that cannot start. */}}
{{- with $secret := lookup "v1" "Secret" .Release.Namespace $name }}
{{- range $keys }}
{{- if not (hasKey ($secret.data | default dict) .) }}
{{- fail (printf "the Secret has no %s; add it with `helm/new-secret.sh %s -n %s`" . (join " " (prepend $people $name)) $.Release.Namespace) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- if and $people (not .Values.airflow.enabled) }}
{{- fail "airflow.users and airflow.approvers are accounts on the chart's Airflow; for your own, set pipeline.approvers" }}
{{- end }}
{{- if ne (len (uniq (append $people "admin"))) (add1 (len $people)) }}
{{- fail "nobody may be in both airflow.users and airflow.approvers, and admin in neither" }}
{{- end }}
{{- if and .Values.airflow.approvers .Values.pipeline.approvers }}
{{- fail "set airflow.approvers or pipeline.approvers, but not both" }}
{{- end }}
{{- if and .Values.airflow.enabled (gt (int .Values.pipeline.train_nodes) (int .Values.airflow.parallelism)) }}
{{- fail "all training nodes run at once: raise airflow.parallelism to pipeline.train_nodes or more" }}
{{- end }}
