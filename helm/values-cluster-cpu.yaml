# Two pools with no GPU, to try the cluster out. It needs the KubeRay operator, 1.6 or later.
topology: cluster
frontEnd:
  cpus: 1
  memory: 3Gi
