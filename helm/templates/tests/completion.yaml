apiVersion: v1
kind: Pod
metadata:
  name: {{ include "twinpool.name" . }}-test
  labels: {{- include "twinpool.selector" (list . "test") | nindent 4 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  securityContext: {{- toYaml .Values.podSecurityContext | nindent 4 }}
  imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
  containers:
    - name: completion
      {{- include "twinpool.image" . | nindent 6 }}
      resources:
        requests: {cpu: 100m, memory: 64Mi}
        limits: {cpu: 100m, memory: 64Mi}
      env:
        - {name: URL, value: "http://{{ include "twinpool.name" . }}:{{ .Values.service.port }}"}
        {{- include "twinpool.secretEnv" (list . .Values.secrets.apiKey "KEYS" "api-key") | indent 8 }}
      command:
        - python
        - -c
        - |
          import json, os, urllib.request
          body = json.dumps({"prompt": "Once upon a time", "max_tokens": 8, "ignore_eos": True}).encode()
          key = {"Authorization": "Bearer " + os.environ.get("KEYS", "none").split(",")[0].strip()}
          request = urllib.request.Request(os.environ["URL"] + "/v1/completions", body, key)
          reply = json.load(urllib.request.urlopen(request, timeout=120))
          print(ascii(reply["choices"][0]["text"]))
          assert reply["usage"]["completion_tokens"] == 8
