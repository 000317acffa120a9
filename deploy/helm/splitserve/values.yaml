# Required: the image that you built from deploy/Dockerfile, with its tag or digest.
image: ""
imagePullPolicy: IfNotPresent
# As in a pod: [{name: SECRET}].
imagePullSecrets: []

# A Hugging Face Hub name, or a folder in one of the `volumes`.
model: HuggingFaceTB/SmolLM2-135M-Instruct
# A Secret whose key `token` opens gated models.
hubTokenSecret: ""
# The volume for downloads and compiled kernels, such as {persistentVolumeClaim: {claimName: NAME}}.
# All pods write to it. Without one, each pod downloads the model into an emptyDir.
cache: {}

# Flags for the servers of both roles, without their dashes: {revision: COMMIT, max-batch-size: 128}.
options:
  host: 0.0.0.0
  log-format: json
# As in a pod, for both roles.
env: []
volumes: []
volumeMounts: []
podAnnotations: {}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  # Changing the owner of a model's files at each start would have them hashed again.
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

# The cluster's DNS domain, in which the generation servers look up the context servers.
clusterDomain: cluster.local

# How long a pod goes on taking calls after it is told to stop, so that it is out of its Service first.
preStopSeconds: 5
# How long its open calls then have.
drainSeconds: 25

token:
  enabled: true
  # A Secret with the key `token`. Without one, the chart makes a random token and keeps it across upgrades.
  existingSecret: ""

tls:
  # A Secret with tls.crt, tls.key and ca.crt, for both roles. It turns TLS on.
  secret: ""
  # The name that the chart's own clients expect in the certificate. Default: that of the Service they dial.
  serverName: ""
  # Require client certificates that ca.crt has signed.
  mutual: false

# Each list holds a NetworkPolicy's `from` entries.
networkPolicy:
  enabled: true
  # Who may call the generation servers. Empty: anyone.
  clients: []
  # Who may call the context servers, beside the generation servers.
  contextClients: []
  # Who may read /metrics. Empty: any pod of the cluster.
  scrapers: []

context:
  # With autoscaling, the least number.
  replicas: 2
  # The resource of which a pod takes one for each rank of the option tensor-parallel, such as nvidia.com/gpu.
  # Empty: the pods run on the CPU.
  gpu: ""
  # A server sizes its threads and, on the CPU, its KV pool by these limits.
  resources:
    limits: {cpu: 2, memory: 4Gi}
  # Flags for this role. They win over the common ones.
  options: {}
  # A rollout starts a new pod before it stops an old one. Without a GPU to spare, swap the two numbers.
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  # How many pods may be evicted at once.
  maxDisrupted: 1
  # It needs an adapter that offers the metric as a custom metric of the pods.
  autoscaling:
    enabled: false
    maxReplicas: 8
    metric: splitserve_prompt_tokens_backlog
    averageValue: 4096
  # As in a pod.
  nodeSelector: {}
  tolerations: []
  affinity: {}
  runtimeClassName: ""

# The same keys as `context`, and `service`.
generation:
  replicas: 2
  gpu: ""
  resources:
    limits: {cpu: 2, memory: 4Gi}
  options:
    # A Service balances connections, not calls, so new pods get traffic only as clients connect again.
    max-connection-age: 120
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  maxDisrupted: 1
  autoscaling:
    enabled: false
    maxReplicas: 8
    metric: splitserve_requests_open
    averageValue: 32
  nodeSelector: {}
  tolerations: []
  affinity: {}
  runtimeClassName: ""
  service:
    type: ClusterIP
    annotations: {}

monitoring:
  # A PodMonitor and a PrometheusRule, for the Prometheus Operator.
  podMonitor: false
  alerts: false
  # A ConfigMap with the label grafana_dashboard, for Grafana's sidecar.
  dashboard: false
  # More labels for all three, such as those by which your Prometheus selects them.
  labels: {}

# A Job that `helm test` runs.
loadTest:
  # An image whose entry point is ghz. Without one, there is no Job.
  image: ""
  # A file of deploy/ghz, without its ending.
  config: streams
  # More flags for ghz: [--duration=5m].
  args: []
