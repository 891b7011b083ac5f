# What you set is merged with the chart's own, and wins. docs/guides/kubernetes.md has the rules, and ../values the platforms.

# amd or nvidia. For a fleet with both, install the chart twice, each with its nodeSelector.
vendor: nvidia

# No image is published. Build deploy/Containerfile, and name it here.
image:
  repository: gpunode-exporter
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

nvidia:
  # NVIDIA's runtime puts the driver's library and devices in the container, without reserving a GPU.
  # Set "" where the cluster has no such RuntimeClass, as on EKS, AKS and GKE, or no pod is admitted.
  runtimeClassName: nvidia
  # Runs only where the node label nvidia.com/gpu.deploy.client is true or absent. The GPU Operator changes it before a
  # driver upgrade or a MIG change, which the pod's open handles would block.
  leaveForDriverUpgrades: true

# The exporter's config file, and further flags.
config: {}
arguments: []

# A Secret with web.yaml, for TLS and passwords, and the files that it names.
webConfigSecret: ""

# The next three give the verdict what it needs, and take the privileged Pod Security level. ../values/restricted.yaml
# turns them off, for metrics alone.

# Reads /dev/kmsg, which alone shows some faults: Xids 79, 119 and 120, and amdgpu's hangs and resets. The container is
# privileged and runs as root, and the daemon gives up its capabilities once the log is open.
kernelLog: true

# A folder on the node that nothing else uses, so that findings and history outlive the pod. An init container, as root
# with CHOWN alone, gives it to the exporter's uid.
stateHostPath: /var/lib/gpunode-exporter

# The RDMA counters are seen only from the host's network. The exporter then listens on the node's addresses.
hostNetwork: true

nodeConditions:
  # Publishes the verdict as conditions and events of the node. It needs kernelLog, stateHostPath and Kubernetes 1.30.
  # It turns on owners.kubelet, and makes a service account, its rights, and an admission policy that limits them.
  enabled: false

# Without hostNetwork, opens this port on the node for node-problem-detector's script: 19835, or true for service.port.
hostPort: false

owners:
  # Pod names from the kubelet. The container then runs as root.
  kubelet: false
  podResourcesPath: /var/lib/kubelet/pod-resources
  # Each owner's processes and memory. The pod then shares the host's pid namespace.
  processes: false

nameOverride: ""
fullnameOverride: ""
namespaceOverride: ""

serviceAccount:
  create: false
  # The account to make or use. If it is empty, one that is made has the release's full name.
  name: ""
  annotations: {}
  # With nodeConditions.enabled the token is always mounted, and an account is made unless one is named here.
  automount: false

podAnnotations: {}
podLabels: {}

# The container has a read-only root. Without kernelLog and owners.kubelet it meets the restricted Pod Security level,
# and the uid is left to the image, which has 65534, or to OpenShift.
podSecurityContext: {}
securityContext: {}

# Lists in Kubernetes' own form.
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

nodeSelector: {}
affinity: {}
tolerations: []
# Also tolerates nvidia.com/gpu, amd.com/gpu, and the taints that the controllers in deploy/remediation put on a node.
defaultTolerations: true
priorityClassName: ""
resources:
  requests: {cpu: 20m, memory: 128Mi}
  limits: {memory: 1Gi}
# maxUnavailable is 10%, or 0 with a maxSurge. With hostNetwork there is no surge, since two pods cannot share the port.
rollingUpdate: {}

# The probes ask /-/healthy and /-/ready, or only connect if there is a webConfigSecret. null removes one.
# livenessProbe: {periodSeconds: 30}
# readinessProbe: {periodSeconds: 30}

service:
  enable: true
  type: ClusterIP
  # Headless, since each pod is scraped by itself. Other types ignore None.
  clusterIP: None
  # The exporter listens here too.
  port: 19835
  annotations: {}

serviceMonitor:
  enabled: false
  labels: {}
  # Merged into the endpoint, for its scheme, tlsConfig or basicAuth. Its relabelings follow the chart's.
  endpoint: {interval: 15s}

# Turn these two on in one release only.
prometheusRule:
  enabled: false
  labels: {}
  # Where your people can read docs/runbook.md. Each alert's runbook_url is this, with the alert's anchor.
  runbookUrl: ""
dashboards:
  enabled: false
  labels: {grafana_dashboard: "1"}

# These names from `helm create` and dcgm-exporter's chart work too, and win over their counterparts above:
#   runtimeClassName, kubeletPath, hostPID, volumes, volumeMounts, extraHostVolumes, extraConfigMapVolumes
#   service: address, internalTrafficPolicy
#   serviceMonitor: additionalLabels, apiVersion, honorLabels, interval, scrapeTimeout, relabelings, metricRelabelings
