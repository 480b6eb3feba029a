{{- with .Values.ingress }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "twinpool.name" $ }}
  labels: {{- include "twinpool.labels" $ | nindent 4 }}
  {{- $kept := $.Values.sharedService.create | ternary (dict "helm.sh/resource-policy" "keep") dict }}
  annotations: {{- merge $kept .annotations | toYaml | nindent 4 }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecretName }}
  tls:
    - {hosts: [{{ quote .host }}], secretName: {{ quote .tlsSecretName }}}
  {{- end }}
  rules:
    - host: {{ required "ingress.enabled needs ingress.host" .host | quote }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ $.Values.sharedService.name | default (include "twinpool.name" $) | quote }}
                port: {name: http}
{{- end }}
{{- end }}
