{{- if .Values.prometheusRule.enabled }}
{{- $name := include "twinpool.name" . }}
{{- $own := printf "namespace=%q, job=%q" .Release.Namespace $name }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{- merge (dict) .Values.prometheusRule.labels (include "twinpool.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  groups:
    - name: twinpool
      rules:
        - alert: TwinpoolNotServing
          expr: absent(twinpool_worker_ready{ {{- $own }}} == 1)
          for: 5m
          labels: {severity: critical}
          annotations: {summary: "{{ $name }} has no worker that is ready, or cannot be scraped."}
        - alert: TwinpoolRequestsFail
          expr: >-
            sum(rate(twinpool_requests_total{ {{- $own }}, status=~"5.."}[5m]))
            > 0.01 * sum(rate(twinpool_requests_total{ {{- $own }}}[5m]))
          for: 5m
          labels: {severity: critical}
          annotations: {summary: "Over 1% of the requests to {{ $name }} fail."}
        - alert: TwinpoolMissesSlos
          expr: >-
            sum(rate(twinpool_slo_met_total{ {{- $own }}, target="both"}[10m]))
            < {{ .Values.prometheusRule.attainment }} * sum(rate(twinpool_slo_requests_total{ {{- $own }}}[10m]))
          for: 10m
          labels: {severity: warning}
          annotations: {summary: "Too few requests to {{ $name }} meet both SLOs."}
        - alert: TwinpoolWorkerMissing
          expr: twinpool_worker_ready{ {{- $own }}} == 0
          for: 15m
          labels: {severity: warning}
          annotations: {summary: "{{ "{{ $labels.worker }}" }} of {{ $name }} is not ready."}
        - alert: TwinpoolWorkersRestart
          expr: sum(increase(twinpool_worker_restarts_total{ {{- $own }}}[30m])) > 2
          labels: {severity: warning}
          annotations: {summary: "Workers of {{ $name }} keep being replaced."}
        - alert: TwinpoolHandOffsFail
          expr: >-
            sum(rate(twinpool_kv_transfers_total{ {{- $own }}, outcome="failed"}[10m]))
            > 0.05 * sum(rate(twinpool_kv_transfers_total{ {{- $own }}}[10m]))
          for: 10m
          labels: {severity: warning}
          annotations: {summary: "Over 5% of the hand-offs in {{ $name }} fail, and are computed again."}
        - alert: TwinpoolStreamsPreempted
          expr: rate(twinpool_worker_preemptions_total{ {{- $own }}}[10m]) > 0.1
          for: 10m
          labels: {severity: warning}
          annotations: {summary: "{{ "{{ $labels.worker }}" }} of {{ $name }} is short of KV blocks."}
{{- end }}
