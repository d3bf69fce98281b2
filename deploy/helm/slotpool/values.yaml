# nodes: every pod is a gateway with its own GPUs.
# pool: one gateway without a GPU, and worker pods that dial it.
shape: nodes

# Build it from deploy/docker, and push it where the cluster can pull it.
image: slotpool:cuda
imagePullSecrets: []

# A hub repository, owner/name[:quant], or the absolute path of a model in /cache or /models.
# In the nodes shape it may be "", if secrets.config names the models.
model: HuggingFaceTB/SmolLM2-360M-Instruct
# A claim that holds model files, mounted read-only at /models. Unless `model` is one of them, each
# node serves them all on demand, in place of `model`.
modelsClaim: ""
# Fixed here, because a gateway takes only workers whose slots are alike. With several models they
# hold for each, and a contextSize of 0 fits it.
contextSize: 32768
slots: 4
# More flags for the model's processes (-ctk, --lora), and for the gateway (--max-queue).
modelArgs: []
gatewayArgs: []
# More variables for every pod, such as {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: http://otel:4318}.
env: []

# Names of Secrets that you have made.
secrets:
  apiKey: "" # holds api-key; with neither this nor config, the chart makes one, NAME-api-key
  adminKey: "" # holds admin-key, which may change the server, and shows Prometheus every key's usage
  config: "" # holds slotpool.toml, with named keys and any settings; gateways apply its edits
  # It holds url, a postgresql:// URL for responses, batches and usage. Without it, a single gateway
  # keeps those in SQLite, and several nodes keep none.
  store: ""
  hubToken: "" # holds token
  linkKeys: "" # the pool shape needs it: the four files of slotpool-worker --make-keys
# true makes no key, and then anyone who reaches the Service can use it.
allowUnauthenticated: false
# true serves /metrics/load without a key, for llm-d's endpoint picker. The second names adapters too.
publicLoad: false
publicAdapters: false

# The pods that hold the model: nodes, or workers.
replicas: 2
gpus: 1 # for each pod; 0 runs on the CPU, and needs the image of Dockerfile.cpu
gpuResource: nvidia.com/gpu
# With no memory limit, the cache's host tier takes up to half of the memory request.
resources:
  requests: {cpu: 2, memory: 8Gi}
runtimeClassName: ""
nodeSelector: {}
affinity: {}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
maxUnavailable: 1

# Downloaded and converted models, mounted at /cache.
cache:
  size: 100Gi # a claim for each pod
  storageClass: ""
  existingClaim: "" # instead, one ReadWriteMany claim for all
  # A size, such as 200Gi, gives each pod a second claim, which keeps conversations across restarts.
  # It holds users' prompts. Choose a class of local or block disks, not a network file system.
  diskTier: ""
  diskTierStorageClass: ""

# The gateway of the pool shape.
gateway:
  resources:
    requests: {cpu: 1, memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  storeSize: 8Gi # its claim for SQLite, of cache.storageClass; more than --store-size

service:
  type: ClusterIP
  port: 8080
  sessionAffinity: None # ClientIP keeps a client on one node

# A gateway that is told to stop serves on for `delay` seconds, while Services forget it, and then
# has `timeout` seconds to finish its requests.
drain:
  delay: 5
  timeout: 120

# These two need the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
alerts: "" # --set-file alerts=deploy/prometheus/alerts.yml

# Needs KEDA, and serviceMonitor.enabled.
autoscaling:
  enabled: false
  prometheus: http://prometheus-operated.monitoring.svc:9090
  minReplicas: 1
  maxReplicas: 8
  queueDepth: 4 # waiting requests for each pod
  scaleDownSeconds: 600
