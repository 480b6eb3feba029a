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

{{/* Empty unless the controller has a pod of its own. */}}
{{- define "twinpool.controllerAddress" -}}
{{- if or (dig "controller" "enabled" false .Values.AsMap) (gt (int .Values.frontEnd.replicas) 1) }}{{ include "twinpool.name" . }}-controller:8002{{ end -}}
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

{{/* Takes (root, role, tensor or pipeline). */}}
{{- define "twinpool.parallelSize" -}}
{{- $root := index . 0 }}{{ $kind := index . 2 }}{{ $size := 1 -}}
{{- $aliases := eq $kind "tensor" | ternary (list "tp-size" "num-shard") (list "pp-size") -}}
{{- range concat $aliases (list (printf "%s-parallel-size" $kind) (printf "%s-%s-parallel-size" (index . 1) $kind)) -}}
  {{- $size = include "twinpool.setting" (list $root .) | default $size -}}
{{- end -}}
{{- $size -}}
{{- end }}

{{/* Takes (root, role). The GPUs of one worker. */}}
{{- define "twinpool.ranks" -}}
{{- mul (include "twinpool.parallelSize" (append . "tensor")) (include "twinpool.parallelSize" (append . "pipeline")) -}}
{{- end }}

{{/* Not empty if some worker's pod has GPUs. */}}
{{- define "twinpool.hasGpus" -}}
{{- if eq .Values.topology "single-node" }}{{ .Values.frontEnd.gpus | default "" }}{{ else -}}
{{- range .Values.workerGroups }}{{ if or .replicas (include "twinpool.setting" (list $ "max-workers")) }}{{ .gpus | default "" }}{{ end }}{{ end -}}
{{- end -}}
{{- end }}

{{/* The workers' kind of accelerator: settings.device, or else the one whose vendor gpuResourceName names. */}}
{{- define "twinpool.device" -}}
{{- $byVendor := dict "amd.com" "rocm" "gpu.intel.com" "xpu" "huawei.com" "npu" -}}
{{- include "twinpool.setting" (list . "device") | default (get $byVendor (splitList "/" .Values.gpuResourceName | first)) | default "cuda" -}}
{{- end }}

{{/* What a pod's gpus ask for. While gpuResourceName has its default, that follows settings.device. */}}
{{- define "twinpool.gpuResource" -}}
{{- $byDevice := dict "rocm" "amd.com/gpu" "xpu" "gpu.intel.com/xe" "npu" "huawei.com/Ascend910" -}}
{{- eq .Values.gpuResourceName "nvidia.com/gpu" | ternary (get $byDevice (include "twinpool.device" .)) "" | default .Values.gpuResourceName -}}
{{- end }}

{{/* The config file. One pod with several GPUs gets as many workers as they hold, unless the settings say. */}}
{{- define "twinpool.settings" -}}
{{- $settings := deepCopy .Values.settings }}{{ $given := list -}}
{{- range $key, $_ := $settings }}{{ $given = append $given (lower $key | replace "_" "-" | trimAll "-") }}{{ end -}}
{{- range $key, $instead := dict "host" "service" "port" "service.port" "grpc-port" "service.grpcPort" "shutdown-grace-s" "drainSeconds" "api-key" "secrets.apiKey" "admin-key" "secrets.adminKey" "controller-address" "controller.enabled" "cluster-key" "secrets.rayToken" -}}
  {{- if has $key $given }}{{ fail (printf "settings.%s belongs to the chart; use %s" $key $instead) }}{{ end -}}
{{- end -}}
{{- if .Values.tenantsSecret }}{{ $_ := set $settings "tenants-file" "/srv/tenants/tenants.yaml" }}{{ end -}}
{{- /* Left to choose, Twinpool would take the CPU if the GPUs' pods came late. */ -}}
{{- if and (include "twinpool.hasGpus" .) (not (has "device" $given)) }}{{ $_ := set $settings "device" (include "twinpool.device" .) }}{{ end -}}
{{- if eq .Values.topology "single-node" -}}
  {{- if not (has "launcher" $given) }}{{ $_ := set $settings "launcher" "local" }}{{ end -}}
  {{- $counted := or (has "workers" $given) (has "prefill-workers" $given) (has "decode-workers" $given) (has "max-workers" $given) -}}
  {{- if and (gt (int .Values.frontEnd.gpus) 1) (not $counted) }}
    {{- $prefill := include "twinpool.ranks" (list . "prefill") }}{{ $decode := include "twinpool.ranks" (list . "decode") -}}
    {{- $pair := add $prefill $decode }}{{ $gpus := int .Values.frontEnd.gpus -}}
    {{- $_ := set $settings "workers" (max 1 (add (mul 2 (div $gpus $pair)) (ge (mod $gpus $pair) (int64 $decode) | ternary 1 0))) -}}
  {{- end -}}
{{- end -}}
{{- toYaml $settings -}}
{{- end }}
