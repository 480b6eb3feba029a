# single-node: one Deployment holds the front end and its workers, and needs no operator.
# cluster: a KubeRay RayCluster holds the workers, and the Deployment only the front end.
topology: single-node

image:
  repository: twinpool # Build it from the Dockerfile, and push it where the nodes can pull it.
  tag: "" # The chart's appVersion if empty.
  pullPolicy: IfNotPresent
  pullSecrets: []

# Twinpool's own config file, as it is: docs/settings.md lists the keys. The chart owns host, port,
# grpc-port, shutdown-grace-s, controller-address and the keys, and sets device if workers have gpus.
settings:
  model: HuggingFaceTB/SmolLM2-135M-Instruct

# In each pod, requests equal limits.
frontEnd: # With topology single-node, the workers share these.
  replicas: 1 # More need topology cluster, and turn the controller's pod on.
  cpus: 2
  memory: 6Gi
  gpus: 0
  extraResources: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# The next three apply to topology cluster.
controller: # In a pod of its own, so that the workers outlive it and every front end.
  enabled: false
  cpus: 2
  memory: 4Gi
  nodeSelector: {}
  tolerations: []
  affinity: {}

head:
  cpus: 1
  memory: 4Gi
  nodeSelector: {}
  tolerations: []
  affinity: {}

# A pod runs a rank for each of its GPUs, or one stage of a worker if it has none. A group has the keys
# of frontEnd, with role.
# Add groups for other kinds of node.
workerGroups:
  prefill:
    role: prefill
    replicas: 1
    cpus: 2
    memory: 6Gi
    gpus: 0
  decode:
    role: decode
    replicas: 1
    cpus: 2
    memory: 6Gi
    gpus: 0

# With settings.max-workers, Ray's autoscaler adds and removes pods: each group has from its replicas
# to its maxReplicas, which is settings.max-workers unless the group gives one.
autoscaler:
  idleTimeoutSeconds: 60 # A pod with no worker goes after this long.

# Or a MIG profile, such as nvidia.com/mig-3g.40gb. If settings.device is rocm, xpu or npu, the default is that
# vendor's usual resource.
gpuResourceName: nvidia.com/gpu
runtimeClassName: "" # For the pods that have GPUs.

# Give a value, or the name of a Secret of your own that has the key named here.
secrets:
  apiKey: # api-key. Several keys are separated by commas.
    value: ""
    existingSecret: ""
  adminKey: # admin-key. Without one, nobody can add, drain or re-role a worker.
    value: ""
    existingSecret: ""
  hubToken: # hub-token
    value: ""
    existingSecret: ""
  rayToken: # auth_token. With neither, the first install makes one and upgrades keep it.
    value: ""
    existingSecret: ""

# A Secret of your own whose key tenants.yaml is a --tenants-file. A change to it needs no restart.
# `helm test` then needs secrets.apiKey too.
tenantsSecret: ""

# Models, compiled kernels and step profiles. Without a claim or a host path, each pod downloads anew.
modelCache:
  existingClaim: ""
  hostPath: ""
  claim:
    create: false
    size: 100Gi
    storageClassName: ""
    accessModes: [ReadWriteOnce] # Topology cluster needs ReadWriteMany.

sharedMemorySize: 1Gi # /dev/shm, which counts towards each pod's memory.

startupTimeoutSeconds: 3600 # For nodes to arrive, and the model to download and load.
drainSeconds: 120 # How long streams may go on in a pod that is being deleted.

service:
  type: ClusterIP
  port: 8000
  grpcPort: 0 # 0 serves no gRPC.
  annotations: {}

# Releases that give the same name stand behind one more Service, which one of them creates.
# Uninstalling that release leaves the Service in place.
sharedService:
  name: ""
  create: false

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecretName: ""
  annotations: {}

networkPolicy:
  enabled: true
  apiFrom: [] # NetworkPolicy peers that may call the API. Empty is everyone.

disruptionBudget:
  workers: true # Each group loses one pod at a time.
  frontEnd: false # Keeps one front end, and the head. A node with the only one then cannot be drained.

serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

# Alerts on what the ServiceMonitor scrapes. docs/runbook.md says what to do about each.
prometheusRule:
  enabled: false
  labels: {}
  attainment: 0.9  # The share of requests that should meet both SLOs.

grafanaDashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

# NCCL's own variables, such as NCCL_IB_HCA. Unless NCCL_SOCKET_IFNAME is set, a worker uses the
# interface that has its pod's address.
nccl:
  NCCL_DEBUG: WARN

# The rest applies to every pod.
env: []
extraVolumes: []
extraVolumeMounts: []
podAnnotations: {}
podLabels: {}
serviceAccountName: ""
priorityClassName: ""
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  capabilities:
    drop: [ALL]
