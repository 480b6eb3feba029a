{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "twinpool.name" . }}
  labels: {{- merge (dict) .Values.serviceMonitor.labels (include "twinpool.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "twinpool.selector" (list . "front-end") | nindent 6 }}
  endpoints:
    - {port: http, path: /metrics, interval: {{ .Values.serviceMonitor.interval }}}
{{- end }}
{{- if .Values.grafanaDashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "twinpool.name" . }}-dashboard
  labels: {{- merge (dict) .Values.grafanaDashboard.labels (include "twinpool.labels" . | fromYaml) | toYaml | nindent 4 }}
data:
  twinpool.json: {{ .Files.Get "dashboards/twinpool.json" | quote }}
{{- end }}
