{{- $name := include "twinpool.name" . }}{{ $data := dict }}
{{- range $key, $secret := dict "api-key" .Values.secrets.apiKey "admin-key" .Values.secrets.adminKey "hub-token" .Values.secrets.hubToken "auth_token" .Values.secrets.rayToken }}
  {{- if and $secret.value $secret.existingSecret }}{{ fail (printf "give the %s as a value or as an existingSecret, not both" $key) }}{{ end }}
  {{- with $secret.value }}{{ $_ := set $data $key (b64enc .) }}{{ end }}
{{- end }}
{{- if and (eq .Values.topology "cluster") (not .Values.secrets.rayToken.existingSecret) (not $data.auth_token) }}
  {{- $kept := dig "data" "auth_token" "" (lookup "v1" "Secret" .Release.Namespace $name) }}
  {{- $_ := set $data "auth_token" ($kept | default (randAlphaNum 48 | b64enc)) }}
{{- end }}
{{- if $data }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "twinpool.labels" . | nindent 4 }}
data: {{- toYaml $data | nindent 2 }}
{{- end }}
