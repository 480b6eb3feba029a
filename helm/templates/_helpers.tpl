{{/* Short enough for the names that KubeRay derives from it. */}}
{{- define "twinpool.name" -}}
{{- $name := contains "twinpool" .Release.Name | ternary .Release.Name (printf "%s-twinpool" .Release.Name) | replace "." "-" -}}
{{- if not (regexMatch "^[a-z]" $name) }}{{ $name = printf "t-%s" $name }}{{ end -}}
{{- gt (len $name) 40 | ternary (printf "%s-%s" (trunc 33 $name) (sha256sum $name | trunc 6)) $name -}}
{{- end }}

{{- define "twinpool.labels" -}}
app.kubernetes.io/name: twinpool
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes (root, component). Pods carry no app.kubernetes.io/name, which KubeRay sets and selects by. */}}
{{- define "twinpool.selector" -}}
twinpool/release: {{ (index . 0).Release.Name | quote }}
twinpool/component: {{ index . 1 | quote }}
{{- end }}

{{- define "twinpool.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext: {{- toYaml .Values.securityContext | nindent 2 }}
{{- end }}

{{/* Takes (root, entry of .Values.secrets, variable, key). Nothing if the secret is not in use. */}}
{{- define "twinpool.secretEnv" -}}
{{- $root := index . 0 }}{{ $secret := index . 1 }}{{ $key := index . 3 -}}
{{- if or $secret.value $secret.existingSecret (eq $key "auth_token") }}
- name: {{ index . 2 }}
  valueFrom:
    secretKeyRef:
      name: {{ $secret.existingSecret | default (include "twinpool.name" $root) | quote }}
      key: {{ $key }}
{{- end }}
{{- end }}

{{/* Takes (root, a setting's name). Its value, however the key is spelt. */}}
{{- define "twinpool.setting" -}}
{{- $name := index . 1 -}}
{{- range $key, $value := (index . 0).Values.settings }}{{ if eq (lower $key | replace "_" "-" | trimAll "-") $name }}{{ $value | default "" }}{{ end }}{{ end -}}
{{- end }}

{{/* The config file. One pod with several GPUs gets a worker for each, unless the settings say. */}}
{{- define "twinpool.settings" -}}
{{- $settings := deepCopy .Values.settings }}{{ $given := list -}}
{{- range $key, $_ := $settings }}{{ $given = append $given (lower $key | replace "_" "-" | trimAll "-") }}{{ end -}}
{{- range $key, $instead := dict "host" "service" "port" "service.port" "grpc-port" "service.grpcPort" "shutdown-grace-s" "drainSeconds" "api-key" "secrets.apiKey" "admin-key" "secrets.adminKey" -}}
  {{- if has $key $given }}{{ fail (printf "settings.%s belongs to the chart; use %s" $key $instead) }}{{ end -}}
{{- end -}}
{{- if eq .Values.topology "single-node" -}}
  {{- if not (has "launcher" $given) }}{{ $_ := set $settings "launcher" "local" }}{{ end -}}
  {{- $counted := or (has "workers" $given) (has "prefill-workers" $given) (has "decode-workers" $given) (has "max-workers" $given) -}}
  {{- if and (gt (int .Values.frontEnd.gpus) 1) (not $counted) }}{{ $_ := set $settings "workers" .Values.frontEnd.gpus }}{{ end -}}
{{- end -}}
{{- toYaml $settings -}}
{{- end }}
