{{- define "twinpool.headContainer" -}}
command:
  - /bin/sh
  - -ec
  - |
    unset RAY_ADDRESS
    {{ include "twinpool.raiseFileLimit" . }}
    exec {{ include "twinpool.rayStart" (list 0 0) }} --head --port=6379 --include-dashboard=false{{ if include "twinpool.setting" (list . "max-workers") }} --no-monitor{{ end }} --block
ports:
  - {name: gcs-server, containerPort: 6379}
{{ include "twinpool.rayProbes" . }}
lifecycle:
  preStop: # An upgrade deletes all pods at once, and workers cannot drain without the head. Only their nodes have CPUs.
    exec:
      command:
        - /bin/sh
        - -c
        - |
          unset RAY_ADDRESS
          timeout {{ add .Values.drainSeconds 10 }} python -c 'import ray, time
          ray.init("auto")
          while ray.cluster_resources().get("CPU"): time.sleep(1)' || true
{{- end }}

{{- define "twinpool.workerContainer" -}}
{{- $root := index . 0 }}{{ $group := index . 1 }}{{ $gpus := $group.gpus | default 0 -}}
{{- /* Ray counts every vendor's GPUs as GPU, and NPUs as a resource of their own. */ -}}
{{- $npus := eq (include "twinpool.device" $root) "npu" -}}
command:
  - /bin/sh
  - -ec
  - |
    rm -f "$TWINPOOL_DRAIN_FILE"
    {{ include "twinpool.raiseFileLimit" $root }}
    {{ include "twinpool.waitForHead" $root }}
    exec {{ include "twinpool.rayStart" (list $group.cpus (ternary 0 $gpus $npus)) }}{{ if $npus }} --resources='{"NPU": {{ $gpus }}}'{{ end }} --address="$RAY_ADDRESS" --labels=twinpool/role={{ $group.role }} --block
{{ include "twinpool.rayProbes" $root }}
lifecycle:
  preStop: # Workers leave once the file is written to, and each holds a lock on it until it has gone.
    exec:
      command: [/bin/sh, -c, 'echo drain >> "$TWINPOOL_DRAIN_FILE"; flock -w {{ add $root.Values.drainSeconds 5 }} "$TWINPOOL_DRAIN_FILE" true']
{{- end }}

{{/* Takes (root, the pods' annotations, max-workers). */}}
{{- define "twinpool.workerGroups" -}}
{{- $root := index . 0 }}{{ $annotations := index . 1 }}{{ $most := index . 2 }}
{{- $drain := list (dict "name" "TWINPOOL_DRAIN_FILE" "value" "/srv/scratch/drain") }}
{{- range $name, $group := $root.Values.workerGroups }}
{{- $gpus := $group.gpus | default 0 }}{{ $tensor := include "twinpool.parallelSize" (list $root $group.role "tensor") | int }}
{{- $wide := false }}
{{- range list "enable-expert-parallel" "enable-dp-attention" }}{{ range list . (printf "%s-%s" $group.role .) }}
  {{- if include "twinpool.setting" (list $root .) }}{{ $wide = true }}{{ end }}
{{- end }}{{ end }}
{{- if and (or $group.replicas $most) (mod $gpus $tensor) (not $wide) }}
{{- fail (printf "a tensor-parallel group is in one pod: give workerGroups.%s a multiple of %d gpus" $name $tensor) }}
{{- end }}
- groupName: {{ quote $name }}
  replicas: {{ $group.replicas }}
  minReplicas: {{ $most | empty | ternary 0 $group.replicas }}
  maxReplicas: {{ $most | empty | ternary 4096 (max $group.replicas (dig "maxReplicas" $most $group)) }}
  # For the autoscaler, which otherwise counts only resources whose names end in "gpu", and so no MIG slice.
  {{- if eq (include "twinpool.device" $root) "npu" }}
  rayStartParams: {resources: {{ dict "NPU" $gpus | toJson | toJson | quote }}}
  {{- else }}
  rayStartParams: {num-gpus: {{ quote $gpus }}}
  {{- end }}
  template:
    {{- include "twinpool.pod" (dict "root" $root "component" (printf "workers-%s" $name) "shape" $group "container" (include "twinpool.workerContainer" (list $root $group)) "annotations" $annotations "env" $drain) | nindent 4 }}
{{- end }}
{{- end }}

{{- if eq .Values.topology "cluster" }}
{{- if and .Values.modelCache.claim.create (not (has "ReadWriteMany" .Values.modelCache.claim.accessModes)) }}
{{- fail "with topology cluster, pods on several nodes share the cache: set modelCache.claim.accessModes to [ReadWriteMany]" }}
{{- end }}
{{- if .Values.frontEnd.gpus }}
{{- fail "with topology cluster, the front end uses no GPU: give gpus to workerGroups" }}
{{- end }}
{{- $annotations := dict "ray.io/overwrite-container-cmd" "true" "checksum/secrets" (omit .Values.secrets "apiKey" "adminKey" | toJson | sha256sum) }}
{{- $most := include "twinpool.setting" (list . "max-workers") }}
{{- $groups := include "twinpool.workerGroups" (list . $annotations $most) | fromYamlArray }}
{{- $checksum := toJson $groups | sha256sum }}
{{- /*
The autoscaler writes to workerGroupSpecs, which Kubernetes treats as one value with one owner. Helm 4 meets no
conflict if it applies that value as it stands, so groups that have not changed are copied from the cluster.
Groups that have changed keep the number of pods that the autoscaler gave them.
*/}}
{{- with and $most (lookup "ray.io/v1" "RayCluster" .Release.Namespace (include "twinpool.name" .)) }}
  {{- if eq $checksum (dig "metadata" "annotations" "checksum/worker-groups" "" .) }}
    {{- $groups = .spec.workerGroupSpecs }}
  {{- else }}
    {{- range $live := .spec.workerGroupSpecs }}{{ range $groups }}{{ if eq .groupName $live.groupName }}
      {{- $_ := set . "replicas" (max .minReplicas (min .maxReplicas $live.replicas)) }}
    {{- end }}{{ end }}{{ end }}
  {{- end }}
{{- end }}
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: {{ include "twinpool.name" . }}
  labels: {{- include "twinpool.labels" . | nindent 4 }}
  annotations: {checksum/worker-groups: {{ quote $checksum }}}
spec:
  upgradeStrategy:
    type: Recreate # Otherwise KubeRay leaves running pods as they are.
  {{- if $most }}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: {{ .Values.autoscaler.idleTimeoutSeconds }}
    securityContext: {{- toYaml .Values.securityContext | nindent 6 }}
    volumeMounts: # It logs in the head's RAY_TMPDIR, and KubeRay shares only /tmp/ray with it.
      - {name: scratch, mountPath: /srv/scratch}
    env:
      - {name: HOME, value: /srv/scratch}
      - {name: RAY_TMPDIR, value: /srv/scratch}
      - {name: RAY_AUTH_MODE, value: token}
      {{- include "twinpool.secretEnv" (list . .Values.secrets.rayToken "RAY_AUTH_TOKEN" "auth_token") | indent 6 }}
  {{- end }}
  headGroupSpec:
    # The autoscaler reads these, and would otherwise count on the head's CPUs.
    rayStartParams: {{ $most | empty | ternary dict (dict "num-cpus" "0") | toJson }}
    template:
      {{- include "twinpool.pod" (dict "root" . "component" "head" "shape" .Values.head "container" (include "twinpool.headContainer" .) "annotations" $annotations "callsKubernetes" $most) | nindent 6 }}
  workerGroupSpecs: {{- toYaml $groups | nindent 4 }}
{{- end }}
