{{- define "clipsieve.labels" -}}
app.kubernetes.io/name: {{ index . 1 }}
app.kubernetes.io/instance: {{ (index . 0).Release.Name | quote }}
{{- end }}

{{- define "clipsieve.metadata" -}}
name: {{ (index . 0).Release.Name }}-{{ index . 1 }}
labels:
  {{- include "clipsieve.labels" . | nindent 2 }}
{{- end }}

{{/* Where a server listens, and where other pods find it. */}}
{{- define "clipsieve.bind" -}}
{{ ternary "127.0.0.1" "0.0.0.0" .Values.hostNetwork }}
{{- end }}

{{- define "clipsieve.host" -}}
{{ ternary "127.0.0.1" (printf "%s-%s" (index . 0).Release.Name (index . 1)) (index . 0).Values.hostNetwork }}
{{- end }}

{{- define "clipsieve.mlflowUri" -}}
http://{{ include "clipsieve.host" (list . "mlflow") }}:5000
{{- end }}

{{- define "clipsieve.sharedClaim" -}}
{{ .Values.shared.existingClaim | default (printf "%s-shared" .Release.Name) }}
{{- end }}

{{/* Takes the root and a user id. */}}
{{- define "clipsieve.pod" -}}
{{- $values := (index . 0).Values -}}
hostNetwork: {{ $values.hostNetwork }}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: {{ index . 1 }}
  fsGroup: {{ index . 1 }}
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with $values.images.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Takes the root and a key of `images`. */}}
{{- define "clipsieve.container" -}}
{{- $images := (index . 0).Values.images -}}
image: {{ get $images (index . 1) | quote }}
imagePullPolicy: {{ $images.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Takes the root and a dict from variables to keys of the Secret. */}}
{{- define "clipsieve.secretEnv" -}}
{{- range $variable, $key := index . 1 }}
- name: {{ $variable }}
  valueFrom:
    secretKeyRef: {name: {{ (index $ 0).Values.secret | quote }}, key: {{ $key }}}
{{- end }}
{{- end }}

{{/* Takes the root, a port and a path. */}}
{{- define "clipsieve.httpProbes" -}}
{{- $get := dict "port" (index . 1) "path" (index . 2) }}
{{- if (index . 0).Values.hostNetwork }}{{ $_ := set $get "host" "127.0.0.1" }}{{ end -}}
startupProbe: {httpGet: {{ toJson $get }}, periodSeconds: 3, timeoutSeconds: 10, failureThreshold: 200}
readinessProbe: {httpGet: {{ toJson $get }}, periodSeconds: 15, timeoutSeconds: 10}
livenessProbe: {httpGet: {{ toJson $get }}, periodSeconds: 30, timeoutSeconds: 20, failureThreshold: 6}
{{- end }}

{{/* Takes the root, a name and that name's values. The data outlives `helm uninstall`. */}}
{{- define "clipsieve.claim" -}}
{{- $values := index . 2 -}}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "clipsieve.metadata" . | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [{{ $values.accessMode | default "ReadWriteOnce" }}]
  {{- with $values.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ $values.size }}}
{{- end }}

{{/* Takes the root, a name and a port. */}}
{{- define "clipsieve.service" -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "clipsieve.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "clipsieve.labels" . | nindent 4 }}
  ports:
    - port: {{ index . 2 }}
{{- end }}

{{/* Takes the root and a name. One replica, replaced whole: each server holds a volume. */}}
{{- define "clipsieve.deploymentHead" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "clipsieve.metadata" . | nindent 2 }}
spec:
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "clipsieve.labels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "clipsieve.labels" . | nindent 8 }}
{{- end }}

{{/*
Takes the root, a name and a number of retries. It runs at each install and upgrade.
Not a hook: a claim that binds to its first user would keep `helm install --wait` from ever running it.
*/}}
{{- define "clipsieve.jobHead" -}}
{{- $root := index . 0 -}}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "clipsieve.metadata" (list $root (print (index . 1) "-" $root.Release.Revision)) | nindent 2 }}
spec:
  backoffLimit: {{ index . 2 }}
  template:
    spec:
      {{- include "clipsieve.pod" (list $root 1000) | nindent 6 }}
      restartPolicy: Never
{{- end }}

{{- define "clipsieve.waitForPostgres" -}}
- name: wait-for-postgres
  {{- include "clipsieve.container" (list . "postgres") | nindent 2 }}
  command: [sh, -c, 'until pg_isready --host "$0" --username postgres; do sleep 1; done', {{ include "clipsieve.host" (list . "postgres") | quote }}]
{{- end }}
