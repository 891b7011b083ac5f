# amd or nvidia. For a fleet with both, install the chart twice, each with its nodeSelector.
vendor: nvidia

# No image is published. Build deploy/Containerfile, and name it here.
image:
  repository: gpunode-exporter
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# NVIDIA's runtime puts the driver's library and devices in the container, without reserving a GPU.
nvidia:
  runtimeClassName: nvidia

# The exporter's config file.
config: {}

# A Secret with web.yaml, for TLS and passwords, and the files that it names.
webConfigSecret: ""

# Reading /dev/kmsg takes a privileged container that runs as root.
kernelLog: false

owners:
  # Pod names from the kubelet. The container then runs as root, with no capabilities.
  kubelet: false
  podResourcesPath: /var/lib/kubelet/pod-resources
  # Each owner's processes and memory. The pod then shares the host's pid namespace.
  processes: false

# A folder on the node, writable by uid 65534, so that findings outlast the pod.
stateHostPath: ""

nodeSelector: {}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists}
  - {key: amd.com/gpu, operator: Exists}
priorityClassName: ""
resources:
  requests: {cpu: 20m, memory: 128Mi}
  limits: {memory: 1Gi}

serviceMonitor:
  enabled: false
  labels: {}
  # Merged into the endpoint, for its scheme, tlsConfig or basicAuth.
  endpoint: {interval: 15s}

# Turn these two on in one release only.
prometheusRule:
  enabled: false
  labels: {}
dashboards:
  enabled: false
  labels: {grafana_dashboard: "1"}
