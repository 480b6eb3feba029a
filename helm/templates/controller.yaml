{{- define "twinpool.controllerContainer" -}}
command:
  - /bin/sh
  - -ec
  - |
    {{ include "twinpool.raiseFileLimit" . }}
    {{ include "twinpool.waitForHead" . }}
    {{ include "twinpool.rayStart" (list 0 0) }} --address="$RAY_ADDRESS"
    exec twinpool serve --config /srv/settings/twinpool.yaml --front-ends 0 \
      --controller-address {{ include "twinpool.controllerAddress" . }} --shutdown-grace-s {{ .Values.drainSeconds }}
ports:
  - {name: controller, containerPort: 8002}
# The pod's first process holds this port, and itself replaces a controller that dies or freezes.
startupProbe:
  tcpSocket: {port: controller}
  periodSeconds: 1
  failureThreshold: {{ .Values.startupTimeoutSeconds | int }}
readinessProbe:
  tcpSocket: {port: controller}
  periodSeconds: 2
livenessProbe:
  tcpSocket: {port: controller}
  periodSeconds: 10
{{- end }}
{{- if include "twinpool.controllerAddress" . }}
{{- if ne .Values.topology "cluster" }}
{{- fail "frontEnd.replicas above 1 and controller.enabled need topology cluster; in one pod, set settings.front-ends" }}
{{- end }}
{{- $name := printf "%s-controller" (include "twinpool.name" .) }}
{{- $annotations := dict "checksum/settings" (list (include "twinpool.settings" .) (omit .Values.secrets "apiKey" "adminKey") | toJson | sha256sum) }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "twinpool.labels" . | nindent 4 }}
spec:
  ports:
    - {name: controller, port: 8002, targetPort: controller}
  selector: {{- include "twinpool.selector" (list . "controller") | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "twinpool.labels" . | nindent 4 }}
spec:
  replicas: 1
  strategy:
    type: Recreate
  progressDeadlineSeconds: {{ add .Values.startupTimeoutSeconds 60 }}
  selector:
    matchLabels: {{- include "twinpool.selector" (list . "controller") | nindent 6 }}
  template:
    {{- include "twinpool.pod" (dict "root" . "component" "controller" "shape" .Values.controller "container" (include "twinpool.controllerContainer" .) "annotations" $annotations) | nindent 4 }}
{{- end }}
