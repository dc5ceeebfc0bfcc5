# docs/deploy.md is the manual of this chart.

# daemonset: one sidecar on each node, for all the engines there. The cache outlives every pod.
# in-pod: a Deployment of engines, each with a sidecar of its own. The cache goes with the pod.
layout: daemonset

# The image that you built from deploy/Containerfile, with its tag. Required.
image: ""
imagePullSecrets: []

# The arena of each sidecar, in whole MiB, GiB or TiB. The memory request and limit, and the volume's size, follow.
size: 16GiB
# What the sidecar's memory limit has beyond the arena and its page tables: the records and the buffers.
overhead: 2GiB
# The sidecar's CPU request. It gets no limit, since a throttled sidecar delays every engine.
cpu: 2

# curve, tcp or rdma. The last two are faster, but leave the payload in the clear.
transport: curve
# More flags of kvsided, with no dashes in front: {eviction: lru, small-pages: true, operator: [ID, ID]}.
settings: {}
# More for the sidecar's container, in Kubernetes' own forms. `devices` are resources: {rdma/hca_shared_devices_a: 1}.
devices: {}
env: []
volumes: []
volumeMounts: []
# An account of yours for the sidecars' pods, which gives them an identity for an object store.
serviceAccountName: ""

key:
  # A Secret that has the entry cluster.key. With none named, the chart makes a key, and keeps it through upgrades.
  existingSecret: ""

networkPolicy:
  enabled: true
  # The namespace whose pods may reach /metrics.
  prometheusNamespace: monitoring

# How long a sidecar that is about to stop may give its hottest prefixes to its peers. 0 turns the drain off.
drainSeconds: 30
# How long a pod has to stop, the drain included.
stopSeconds: 90

tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

monitoring:
  # These two need the Prometheus Operator.
  podMonitor: false
  alerts: false
  # The labels by which your Prometheus selects them, such as {release: kube-prometheus-stack}.
  labels: {}
  # A ConfigMap with the label grafana_dashboard, which the sidecar of Grafana's chart loads.
  dashboard: false

# For the layout daemonset.
daemonset:
  # The nodes that get a sidecar. The default is {kvside/enabled: "true"}.
  nodeSelector: {}
  # The sidecar's directory on each node. It must be on a tmpfs, and no other release there may have the same.
  hostPath: /dev/shm/kvside
  # RoCE takes its addresses from the host's interfaces. No network policy applies there.
  hostNetwork: false
  # A PriorityClass of your own. With none named, the chart makes one.
  existingPriorityClass: ""
  # Whether helm uninstall gives each node its memory back.
  freeOnUninstall: true

# For the layout in-pod.
engine:
  # The image that you built from deploy/engine.Containerfile, with its tag. Required.
  image: ""
  # What vllm serve loads. Required, unless `command` is set.
  model: ""
  # Replaces the command "vllm serve MODEL" and its flags, for another engine.
  command: []
  # Follow the command.
  args: []
  replicas: 2
  # Where the engine serves, and answers /health.
  port: 8000
  # Any user but root.
  user: 1000
  # The default is {limits: {memory: 16Gi, nvidia.com/gpu: 1}}.
  resources: {}
  nodeSelector: {}
  env: []
  volumes: []
  volumeMounts: []
