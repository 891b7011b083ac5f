# docs/guides/kubernetes.md explains how to install this chart, and ../values has a file for each platform.
#
# What you set here is merged with what the chart sets, and yours wins. A schema rejects misspelt keys, except inside
# `config` and inside values that are passed straight to Kubernetes.

# amd or nvidia. For a fleet with both, install the chart twice, each with its own nodeSelector.
vendor: nvidia

# No image is published. Build deploy/Containerfile, push it, and name it here.
image:
  repository: gpunode-exporter
  # If this is empty, the tag is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

nvidia:
  # NVIDIA's runtime adds the driver's libraries and devices to the container, without reserving a GPU.
  # Set "" if the cluster has no such RuntimeClass, as on EKS, AKS and GKE. Otherwise no pod is admitted.
  runtimeClassName: nvidia
  # Runs the pod only where the node label nvidia.com/gpu.deploy.client is "true" or absent. The GPU Operator changes that
  # label before a driver upgrade or a MIG change, which the pod would block by keeping the driver open.
  leaveForDriverUpgrades: true

# The contents of the exporter's config file. docs/reference/configuration.md lists the keys.
config: {}
# More command-line flags. Each replaces the chart's flag of the same name. If you set an address to listen on, here or
# in service.address or config, its port must be service.port.
arguments: []

# The name of a Secret that turns on TLS or passwords. It holds web.yaml, in the format of --web.config.file, and the
# files that web.yaml names. It takes the place of tlsServerConfig and basicAuth in dcgm-exporter's chart.
webConfigSecret: ""

# The verdict needs the next three values, and each of them needs the privileged Pod Security level.
# ../values/restricted.yaml turns them off, for sites that want only metrics.

# Reads /dev/kmsg. Without it, Xids 79, 119 and 120 can be missed, and amdgpu's hangs and resets are always missed.
# It makes the container privileged and runs it as root. The daemon drops its capabilities once the log is open.
# NVIDIA's SRAM error threshold, PCIe ACS settings and other users' JIT caches can be read only with capabilities. If you
# need those, set config.health.drop_capabilities to false.
kernelLog: true

# A folder on the node in which findings and history outlive the pod. Nothing else may use it, because an init container,
# which runs as root with only the CHOWN capability, makes the exporter's uid its owner.
stateHostPath: /var/lib/gpunode-exporter

# Uses the host's network. Without it, RDMA ports have no counters, and are not visible at all in RDMA's exclusive mode.
# Whatever can reach the node can then reach the exporter's port, so use a firewall or webConfigSecret.
hostNetwork: true

nodeConditions:
  # Publishes the verdict as node conditions and events. It needs kernelLog, stateHostPath and Kubernetes 1.30 or later.
  # It turns on owners.kubelet, and creates a service account, a role, and an admission policy that limits the role.
  enabled: false

# Opens a port on the node for node-problem-detector's script, which needs one if hostNetwork is off.
# Give a number such as 19835, or true for service.port.
hostPort: false

owners:
  # Asks the kubelet which pod has each GPU. The container then runs as root, and mounts podResourcesPath.
  kubelet: false
  podResourcesPath: /var/lib/kubelet/pod-resources
  # Finds the owner and the GPU memory of each process. The pod then shares the host's pid namespace.
  processes: false

nameOverride: ""
fullnameOverride: ""
namespaceOverride: ""

# With nodeConditions.enabled, the token is always mounted, and an account is created unless you name one.
serviceAccount:
  create: false
  # The account to create or use. If this is empty, a new account gets the release's full name.
  name: ""
  annotations: {}
  automount: false

# Merged by key. The labels app.kubernetes.io/name and app.kubernetes.io/instance cannot be changed.
podAnnotations: {}
podLabels: {}

# Merged by key, and a null in securityContext removes the chart's setting. If you ask for `privileged` or SYS_ADMIN, the
# chart leaves out the settings that would contradict it. The root filesystem is read-only.
# Unless you set runAsUser, the uid is 0 with kernelLog or owners.kubelet. Otherwise it is the image's 65534, or the one
# that OpenShift assigns.
podSecurityContext: {}
securityContext: {}

# Lists in Kubernetes' own format. An entry replaces the chart's entry with the same name, or for mounts the same mountPath.
# Under MIG, add NVIDIA_MIG_MONITOR_DEVICES=all to extraEnv to get the memory of the entire card.
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

nodeSelector: {}
# A node must match both this and the rule of nvidia.leaveForDriverUpgrades, unless your term names that rule's label.
affinity: {}
# Added to the default tolerations. An entry replaces the default one with the same key.
tolerations: []
# Tolerates nvidia.com/gpu, amd.com/gpu, and the taints that the controllers in deploy/remediation put on a node.
defaultTolerations: true
priorityClassName: ""
resources:
  requests: {cpu: 20m, memory: 128Mi}
  limits: {memory: 1Gi}
# maxUnavailable defaults to 10%, or to 0 if you set maxSurge. With hostNetwork, maxSurge is ignored, because two pods
# cannot share the port.
rollingUpdate: {}

# The probes request /-/healthy and /-/ready. With webConfigSecret, they only open a TCP connection.
# Your settings are merged by key, your handler replaces the chart's, and null removes the probe.
# livenessProbe: {periodSeconds: 30}
# readinessProbe: {periodSeconds: 30}

service:
  enable: true
  type: ClusterIP
  # The Service is headless, because Prometheus scrapes each pod directly. None is ignored for other types of Service.
  clusterIP: None
  # The port of the Service, and the port on which the exporter listens.
  port: 19835
  annotations: {}

# Creates a ServiceMonitor for the Prometheus Operator. It sets `job` to gpunode, and `instance` to the node's name.
serviceMonitor:
  enabled: false
  # Labels by which your Prometheus selects ServiceMonitors.
  labels: {}
  # Merged into the endpoint. Set its scheme, tlsConfig or basicAuth here. Your relabelings run after the chart's.
  endpoint: {interval: 15s}
  # With honorLabels off, a GPU's owner is labelled exported_pod, exported_namespace and exported_container, as with
  # dcgm-exporter's chart. Alerts still name the right pod, but usage by owner and the dashboards' tables of owners then
  # show the exporter's own pod. docs/guides/from-dcgm-exporter.md shows how to have both sets of labels.
  # honorLabels: false

# If you install the chart twice, turn on prometheusRule and dashboards in only one of the releases.

# Creates a PrometheusRule with the alerts and the recording rules.
prometheusRule:
  enabled: false
  labels: {}
  # The URL at which your team can read docs/runbook.md. Each alert's runbook_url is this URL with the alert's anchor.
  runbookUrl: ""
# Creates a ConfigMap of dashboards, with the labels that Grafana's sidecar looks for.
dashboards:
  enabled: false
  labels: {grafana_dashboard: "1"}

# These names from `helm create` and dcgm-exporter's chart work too, and take precedence over their counterparts above:
#   runtimeClassName, kubeletPath, hostPID, volumes, volumeMounts, extraHostVolumes, extraConfigMapVolumes
#   service: address, internalTrafficPolicy
#   serviceMonitor: additionalLabels, apiVersion, honorLabels, interval, scrapeTimeout, relabelings, metricRelabelings
