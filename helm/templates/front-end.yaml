{{- define "twinpool.frontEndContainer" -}}
command:
  - /bin/sh
  - -ec
  - |
    {{- $controller := include "twinpool.controllerAddress" . }}
    {{- if and (eq .Values.topology "cluster") (not $controller) }}
    {{ include "twinpool.raiseFileLimit" . }}
    {{ include "twinpool.waitForHead" . }}
    {{ include "twinpool.rayStart" (list 0 0) }} --address="$RAY_ADDRESS"
    {{- end }}
    case "$POD_IP" in *:*) host="$POD_IP" ;; *) host=0.0.0.0 ;; esac
    exec twinpool serve --config /srv/settings/twinpool.yaml --host "$host" --port 8000 \
      --shutdown-grace-s {{ .Values.drainSeconds }}{{ if .Values.service.grpcPort }} --grpc-port 8001{{ end }}{{ with $controller }} --controller-address {{ . }}{{ end }}
ports:
  - {name: http, containerPort: 8000}
  {{- if .Values.service.grpcPort }}
  - {name: grpc, containerPort: 8001}
  {{- end }}
startupProbe:
  httpGet: {path: /health, port: http}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: {{ div .Values.startupTimeoutSeconds 2 }}
readinessProbe:
  httpGet: {path: /health, port: http}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 2
# Not /health: while workers are being replaced, a restart would lose the requests that wait for them.
livenessProbe:
  httpGet: {path: /metrics, port: http}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
lifecycle:
  preStop: # Services take a moment to stop sending requests to a pod that is being deleted.
    exec: {command: [sleep, "5"]}
{{- end }}
{{- $name := include "twinpool.name" . }}
{{- $settings := include "twinpool.settings" . }}
{{- $labels := dict }}
{{- with .Values.sharedService.name }}{{ $_ := set $labels "twinpool/shared-service" . }}{{ end }}
{{- $annotations := dict "checksum/settings" (list $settings .Values.secrets | toJson | sha256sum) }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{- include "twinpool.labels" . | nindent 4 }}
data:
  twinpool.yaml: {{ printf "%s\n" $settings | toYaml | indent 2 | trim }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "twinpool.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.frontEnd.replicas | default 1 }}
  strategy:
    {{- if include "twinpool.controllerAddress" . }}
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 1} # A front end of a release with no controller pod must go first.
    {{- else }}
    type: Recreate # The old front end's workers hold the devices that the new one's need.
    {{- end }}
  progressDeadlineSeconds: {{ add .Values.startupTimeoutSeconds .Values.drainSeconds 60 }}
  selector:
    matchLabels: {{- include "twinpool.selector" (list . "front-end") | nindent 6 }}
  template:
    {{- include "twinpool.pod" (dict "root" . "component" "front-end" "shape" .Values.frontEnd "container" (include "twinpool.frontEndContainer" .) "labels" $labels "annotations" $annotations) | nindent 4 }}
