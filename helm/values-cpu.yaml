# One pod with no GPU.
settings:
  model: HuggingFaceTB/SmolLM2-360M-Instruct
  itl-slo-ms: 250
frontEnd:
  cpus: 4
  memory: 8Gi
