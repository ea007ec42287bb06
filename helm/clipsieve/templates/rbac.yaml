{{- $account := .Values.airflow.existingServiceAccount }}
{{- if .Values.airflow.enabled }}
{{- $account = dict "name" (print .Release.Name "-airflow") }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "clipsieve.metadata" (list . "airflow") | nindent 2 }}
automountServiceAccountToken: false
{{- end }}
---
# The tasks' own account has no rights.
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "clipsieve.metadata" (list . "task") | nindent 2 }}
automountServiceAccountToken: false
{{- if $account.name }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "clipsieve.metadata" (list . "run-pods") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, get, list, patch, delete]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "clipsieve.metadata" (list . "run-pods") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .Release.Name }}-run-pods}
subjects:
  - kind: ServiceAccount
    name: {{ quote $account.name }}
    namespace: {{ $account.namespace | default .Release.Namespace | quote }}
{{- end }}
