{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "twinpool.name" . }}-inside
  labels: {{- include "twinpool.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {twinpool/release: {{ quote .Release.Name }}}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {twinpool/release: {{ quote .Release.Name }}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "twinpool.name" . }}-api
  labels: {{- include "twinpool.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "twinpool.selector" (list . "front-end") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 8000
        {{- if .Values.service.grpcPort }}
        - port: 8001
        {{- end }}
      {{- with .Values.networkPolicy.apiFrom }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
