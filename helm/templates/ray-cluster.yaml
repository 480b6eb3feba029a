{{- define "twinpool.headContainer" -}}
command:
  - /bin/sh
  - -ec
  - |
    unset RAY_ADDRESS
    exec {{ include "twinpool.rayStart" (list 0 0) }} --head --port=6379 --include-dashboard=false --block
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
{{- $annotations := dict "ray.io/overwrite-container-cmd" "true" "checksum/secrets" (omit .Values.secrets "apiKey" | toJson | sha256sum) }}
{{- $drain := list (dict "name" "TWINPOOL_DRAIN_FILE" "value" "/srv/scratch/drain") }}
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: {{ include "twinpool.name" . }}
  labels: {{- include "twinpool.labels" . | nindent 4 }}
spec:
  upgradeStrategy:
    type: Recreate # Otherwise KubeRay leaves running pods as they are.
  headGroupSpec:
    rayStartParams: {}
    template:
      {{- include "twinpool.pod" (dict "root" . "component" "head" "shape" .Values.head "container" (include "twinpool.headContainer" .) "annotations" $annotations) | nindent 6 }}
  workerGroupSpecs:
    {{- range $name, $group := .Values.workerGroups }}
    - groupName: {{ $name }}
      replicas: {{ $group.replicas }}
      minReplicas: 0
      maxReplicas: 4096
      rayStartParams: {}
      template:
        {{- include "twinpool.pod" (dict "root" $ "component" (printf "workers-%s" $name) "shape" $group "container" (include "twinpool.workerContainer" (list $ $group)) "annotations" $annotations "env" $drain) | nindent 8 }}
    {{- end }}
{{- end }}
