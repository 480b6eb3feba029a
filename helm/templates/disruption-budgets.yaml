{{- /* minAvailable, since maxUnavailable needs an owner that can be scaled, and a RayCluster cannot. */}}
{{- $kept := dict }}{{ $cluster := eq .Values.topology "cluster" }}
{{- if .Values.disruptionBudget.frontEnd }}
  {{- $_ := set $kept "front-end" 1 }}
  {{- if $cluster }}{{ $_ := set $kept "head" 1 }}{{ end }}
{{- end }}
{{- if and $cluster .Values.disruptionBudget.workers }}
  {{- range $name, $group := .Values.workerGroups }}
    {{- if gt (int $group.replicas) 1 }}{{ $_ := set $kept (printf "workers-%s" $name) (sub $group.replicas 1) }}{{ end }}
  {{- end }}
{{- end }}
{{- range $component, $count := $kept }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "twinpool.name" $ }}-{{ $component }}
  labels: {{- include "twinpool.labels" $ | nindent 4 }}
spec:
  minAvailable: {{ $count }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "twinpool.selector" (list $ $component) | nindent 6 }}
{{- end }}
