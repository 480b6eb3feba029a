{{/*
The one pod template. It takes a dict of:
  root, component
  shape       frontEnd, controller, head or a worker group
  container   what is particular to it: command, ports, probes, hooks
  env, labels, annotations   more of each, if any
  callsKubernetes            set if it needs its service account's token
*/}}
{{- define "twinpool.pod" -}}
{{- $root := .root }}{{ $values := .root.Values }}{{ $name := include "twinpool.name" .root -}}
{{- $resources := merge (dict "cpu" (toString .shape.cpus) "memory" .shape.memory) (.shape.extraResources | default dict) -}}
{{- $gpuResource := include "twinpool.gpuResource" $root -}}
{{- if .shape.gpus }}{{ $_ := set $resources $gpuResource (toString .shape.gpus) }}{{ else -}}
  {{- range $resource, $_ := $resources }}{{ if or (eq $resource $gpuResource) (regexMatch "^nvidia.com/(gpu|mig-)" $resource) -}}
    {{- fail (printf "%s in extraResources would go unused: give its count as gpus, and its name as gpuResourceName" $resource) -}}
  {{- end }}{{ end -}}
{{- end -}}
{{- $front := eq .component "front-end" }}{{ $serves := or $front (eq .component "controller") }}{{ $cached := ne .component "head" -}}
{{- /* KubeRay ignores tolerations when it decides whether to replace pods. */ -}}
{{- $checksums := dict }}{{ with .shape.tolerations }}{{ $_ := set $checksums "checksum/tolerations" (toJson . | sha256sum) }}{{ end -}}
metadata:
  labels: {{- merge (include "twinpool.selector" (list $root .component) | fromYaml) (.labels | default dict) $values.podLabels | toYaml | nindent 4 }}
  annotations: {{- merge $checksums (.annotations | default dict) $values.podAnnotations | toYaml | nindent 4 }}
spec:
  # The drain, the pause before it, and time to exit.
  terminationGracePeriodSeconds: {{ add $values.drainSeconds 15 }}
  automountServiceAccountToken: {{ not (empty .callsKubernetes) }}
  enableServiceLinks: false
  securityContext: {{- toYaml $values.podSecurityContext | nindent 4 }}
  {{- range $key, $value := dict "serviceAccountName" $values.serviceAccountName "priorityClassName" $values.priorityClassName "runtimeClassName" (and .shape.gpus $values.runtimeClassName) "imagePullSecrets" $values.image.pullSecrets "nodeSelector" .shape.nodeSelector "tolerations" .shape.tolerations "affinity" .shape.affinity }}
  {{- if $value }}
  {{ $key }}: {{ toJson $value }}
  {{- end }}
  {{- end }}
  containers:
    - name: twinpool
      {{- include "twinpool.image" $root | nindent 6 }}
      {{- .container | nindent 6 }}
      resources:
        requests: {{- toYaml $resources | nindent 10 }}
        limits: {{- toYaml $resources | nindent 10 }}
      env:
        - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
        - {name: HOME, value: /srv/scratch}
        - {name: HF_HOME, value: /srv/cache/huggingface}
        - {name: TWINPOOL_CACHE_DIR, value: /srv/cache/twinpool}
        - {name: TRITON_CACHE_DIR, value: /srv/cache/triton}
        {{- if not .shape.gpus }}
        - {name: NVIDIA_VISIBLE_DEVICES, value: void}
        {{- end }}
        {{- if eq $values.topology "cluster" }}
        - {name: RAY_ADDRESS, value: "{{ $name }}-head-svc:6379"}
        - {name: RAY_TMPDIR, value: /srv/scratch}
        - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
        - {name: RAY_AUTH_MODE, value: token}
        {{- include "twinpool.secretEnv" (list $root $values.secrets.rayToken "RAY_AUTH_TOKEN" "auth_token") | indent 8 }}
        {{- end }}
        {{- if $cached }}
        {{- include "twinpool.secretEnv" (list $root $values.secrets.hubToken "HF_TOKEN" "hub-token") | indent 8 }}
        {{- end }}
        {{- if $front }}
        {{- include "twinpool.secretEnv" (list $root $values.secrets.apiKey "TWINPOOL_API_KEY" "api-key") | indent 8 }}
        {{- include "twinpool.secretEnv" (list $root $values.secrets.adminKey "TWINPOOL_ADMIN_KEY" "admin-key") | indent 8 }}
        {{- end }}
        {{- if and $serves (include "twinpool.controllerAddress" $root) }}
        {{- include "twinpool.secretEnv" (list $root $values.secrets.rayToken "TWINPOOL_CLUSTER_KEY" "auth_token") | indent 8 }}
        {{- end }}
        {{- range $key, $value := $values.nccl }}
        - {name: {{ $key }}, value: {{ toJson $value | trimAll "\"" | quote }}}
        {{- end }}
        {{- range concat (.env | default list) $values.env }}
        - {{ toJson . }}
        {{- end }}
      volumeMounts:
        - {name: shared-memory, mountPath: /dev/shm}
        - {name: scratch, mountPath: /srv/scratch}
        {{- if $cached }}
        - {name: cache, mountPath: /srv/cache}
        {{- end }}
        {{- if $serves }}
        - {name: settings, mountPath: /srv/settings, readOnly: true}
        {{- if $values.tenantsSecret }}
        - {name: tenants, mountPath: /srv/tenants, readOnly: true}
        {{- end }}
        {{- end }}
        {{- range $values.extraVolumeMounts }}
        - {{ toJson . }}
        {{- end }}
  volumes:
    - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: {{ $values.sharedMemorySize }}}}
    - {name: scratch, emptyDir: {}}
    {{- if $cached }}
    - name: cache
      {{- with $values.modelCache }}
      {{- if or .existingClaim .claim.create }}
      persistentVolumeClaim: {claimName: {{ .existingClaim | default $name | quote }}}
      {{- else if .hostPath }}
      hostPath: {path: {{ quote .hostPath }}, type: Directory}
      {{- else }}
      emptyDir: {}
      {{- end }}
      {{- end }}
    {{- end }}
    {{- if $serves }}
    - {name: settings, configMap: {name: {{ $name }}}}
    {{- with $values.tenantsSecret }}
    - {name: tenants, secret: {secretName: {{ quote . }}}}
    {{- end }}
    {{- end }}
    {{- range $values.extraVolumes }}
    - {{ toJson . }}
    {{- end }}
{{- end }}

{{/* Takes a shape's CPUs and GPUs. Twinpool puts nothing in Ray's object store. */}}
{{- define "twinpool.rayStart" -}}
ray start --node-ip-address="$POD_IP" --num-cpus={{ index . 0 }} --num-gpus={{ index . 1 }} --object-store-memory=100000000 --dashboard-agent-listen-port=52365
{{- end }}

{{/* As the command that KubeRay would generate does. A container may start with only 1,024. */}}
{{- define "twinpool.raiseFileLimit" -}}
ulimit -Sn 65536 2>/dev/null || ulimit -Sn "$(ulimit -Hn)"
{{- end }}

{{- define "twinpool.waitForHead" -}}
until ray health-check --address="$RAY_ADDRESS" 2>/dev/null; do echo "waiting for the Ray head at $RAY_ADDRESS"; sleep 2; done
{{- end }}

{{/* They ask the Ray node, not the model: a worker that fails is the controller's to replace. */}}
{{- define "twinpool.rayProbes" -}}
{{- $check := dict "httpGet" (dict "path" "/api/healthz" "port" 52365) "timeoutSeconds" 5 -}}
startupProbe: {{ merge (dict "periodSeconds" 2 "failureThreshold" 300) $check | toJson }}
readinessProbe: {{ merge (dict "periodSeconds" 5 "failureThreshold" 3) $check | toJson }}
livenessProbe: {{ merge (dict "periodSeconds" 10 "failureThreshold" 12) $check | toJson }}
{{- end }}
