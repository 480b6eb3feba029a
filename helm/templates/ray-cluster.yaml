{{- define "twinpool.headContainer" -}}
command:
  - /bin/sh
  - -ec
  - |
    unset RAY_ADDRESS
    exec {{ include "twinpool.rayStart" (list 0 0) }} --head --port=6379 --include-dashboard=false{{ if include "twinpool.setting" (list . "max-workers") }} --no-monitor{{ end }} --block
ports:
  - {name: gcs-server, containerPort: 6379}
{{ include "twinpool.rayProbes" . }}
{{- end }}

{{- define "twinpool.workerContainer" -}}
{{- $root := index . 0 }}{{ $group := index . 1 -}}
command:
  - /bin/sh
  - -ec
  - |
    rm -f "$TWINPOOL_DRAIN_FILE"
    {{ include "twinpool.waitForHead" $root }}
    exec {{ include "twinpool.rayStart" (list $group.cpus ($group.gpus | default 0)) }} --address="$RAY_ADDRESS" --labels=twinpool/role={{ $group.role }} --block
{{ include "twinpool.rayProbes" $root }}
lifecycle:
  preStop: # Workers leave once the file is written to, and each holds a lock on it until it has gone.
    exec:
      command: [/bin/sh, -c, 'echo drain >> "$TWINPOOL_DRAIN_FILE"; flock -w {{ add $root.Values.drainSeconds 5 }} "$TWINPOOL_DRAIN_FILE" true']
{{- end }}

{{- if eq .Values.topology "cluster" }}
{{- if and .Values.modelCache.claim.create (not (has "ReadWriteMany" .Values.modelCache.claim.accessModes)) }}
{{- fail "with topology cluster, pods on several nodes share the cache: set modelCache.claim.accessModes to [ReadWriteMany]" }}
{{- end }}
{{- if .Values.frontEnd.gpus }}
{{- fail "with topology cluster, the front end uses no GPU: give gpus to workerGroups" }}
{{- end }}
{{- $annotations := dict "ray.io/overwrite-container-cmd" "true" "checksum/secrets" (omit .Values.secrets "apiKey" "adminKey" | toJson | sha256sum) }}
{{- $drain := list (dict "name" "TWINPOOL_DRAIN_FILE" "value" "/srv/scratch/drain") }}
{{- $most := include "twinpool.setting" (list . "max-workers") }}
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: {{ include "twinpool.name" . }}
  labels: {{- include "twinpool.labels" . | nindent 4 }}
spec:
  upgradeStrategy:
    type: Recreate # Otherwise KubeRay leaves running pods as they are.
  {{- if $most }}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: {{ .Values.autoscaler.idleTimeoutSeconds }}
    securityContext: {{- toYaml .Values.securityContext | nindent 6 }}
    env:
      - {name: RAY_AUTH_MODE, value: token}
      {{- include "twinpool.secretEnv" (list . .Values.secrets.rayToken "RAY_AUTH_TOKEN" "auth_token") | indent 6 }}
  {{- end }}
  headGroupSpec:
    # The autoscaler reads these, and would otherwise count on the head's CPUs.
    rayStartParams: {{ $most | empty | ternary dict (dict "num-cpus" "0") | toJson }}
    template:
      {{- include "twinpool.pod" (dict "root" . "component" "head" "shape" .Values.head "container" (include "twinpool.headContainer" .) "annotations" $annotations "callsKubernetes" $most) | nindent 6 }}
  workerGroupSpecs:
    {{- range $name, $group := .Values.workerGroups }}
    {{- $tensor := include "twinpool.parallelSize" (list $ $group.role "tensor") | int }}
    {{- if and (or $group.replicas $most) (mod ($group.gpus | default 0) $tensor) }}
    {{- fail (printf "a tensor-parallel group is in one pod: give workerGroups.%s a multiple of %d gpus" $name $tensor) }}
    {{- end }}
    - groupName: {{ $name }}
      replicas: {{ $group.replicas }}
      minReplicas: {{ $most | empty | ternary 0 $group.replicas }}
      maxReplicas: {{ $most | empty | ternary 4096 (max $group.replicas (dig "maxReplicas" $most $group)) }}
      rayStartParams: {}
      template:
        {{- include "twinpool.pod" (dict "root" $ "component" (printf "workers-%s" $name) "shape" $group "container" (include "twinpool.workerContainer" (list $ $group)) "annotations" $annotations "env" $drain) | nindent 8 }}
    {{- end }}
{{- end }}
