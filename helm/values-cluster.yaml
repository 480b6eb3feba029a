# Two pools on several GPU nodes. It needs the KubeRay operator, 1.6 or later, and two Secrets:
#   kubectl create secret generic twinpool-api --from-literal=api-key=...
#   kubectl create secret generic hugging-face --from-literal=hub-token=...
topology: cluster
settings:
  model: meta-llama/Llama-3.1-8B-Instruct
  ttft-slo-ms: 1500
  itl-slo-ms: 25
  log-format: json
frontEnd:
  replicas: 2
  cpus: 4
  memory: 8Gi
workerGroups:
  prefill:
    replicas: 2
    cpus: 8
    memory: 48Gi
    gpus: 1
    nodeSelector: &h100
      nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3
    tolerations: &gpu
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  decode:
    replicas: 4
    cpus: 8
    memory: 48Gi
    gpus: 1
    nodeSelector: *h100
    tolerations: *gpu
secrets:
  apiKey:
    existingSecret: twinpool-api
  hubToken:
    existingSecret: hugging-face
modelCache:
  claim:
    create: true
    accessModes: [ReadWriteMany]
sharedMemorySize: 8Gi
service:
  grpcPort: 8001
