# One pod with one GPU. With more, it runs a worker on each.
settings:
  model: Qwen/Qwen3-8B
  ttft-slo-ms: 1500
  itl-slo-ms: 40
frontEnd:
  cpus: 6
  memory: 32Gi
  gpus: 1
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
modelCache:
  claim:
    create: true
