{{- with .Values.modelCache }}
{{- if gt (len (compact (list .existingClaim .hostPath .claim.create))) 1 }}
{{- fail "give only one of modelCache.existingClaim, modelCache.hostPath and modelCache.claim.create" }}
{{- end }}
{{- if .claim.create }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "twinpool.name" $ }}
  labels: {{- include "twinpool.labels" $ | nindent 4 }}
spec:
  accessModes: {{ toJson .claim.accessModes }}
  {{- with .claim.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ .claim.size }}}
{{- end }}
{{- end }}
