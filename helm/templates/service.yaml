{{- define "twinpool.servicePorts" -}}
type: {{ .Values.service.type }}
ports:
  - {name: http, port: {{ .Values.service.port }}, targetPort: http}
  {{- with .Values.service.grpcPort }}
  - {name: grpc, port: {{ . }}, targetPort: grpc, appProtocol: kubernetes.io/h2c}
  {{- end }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "twinpool.name" . }}
  labels:
    {{- include "twinpool.labels" . | nindent 4 }}
    {{- include "twinpool.selector" (list . "front-end") | nindent 4 }}
  annotations: {{- toYaml .Values.service.annotations | nindent 4 }}
spec:
  {{- include "twinpool.servicePorts" . | nindent 2 }}
  selector: {{- include "twinpool.selector" (list . "front-end") | nindent 4 }}
{{- if .Values.sharedService.create }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ required "sharedService.create needs sharedService.name" .Values.sharedService.name | quote }}
  labels: {{- include "twinpool.labels" . | nindent 4 }}
  annotations: {{- merge (dict "helm.sh/resource-policy" "keep") .Values.service.annotations | toYaml | nindent 4 }}
spec:
  {{- include "twinpool.servicePorts" . | nindent 2 }}
  selector:
    twinpool/shared-service: {{ quote .Values.sharedService.name }}
{{- end }}
