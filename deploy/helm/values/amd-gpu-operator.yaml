# AMD's GPU Operator. Pod Security level: privileged.
# The pod reads sysfs and keeps no device open. Do not add tolerations for amd-gpu-driver-upgrade or amd-dcm, which are the
# operator's taints for a driver upgrade and for partitioning. The chart does tolerate amd-gpu-unhealthy, so that the pod
# can see when a node has been repaired.
vendor: amd

# Where the GPUs are virtual functions, the label is feature.node.kubernetes.io/amd-vgpu.
nodeSelector:
  feature.node.kubernetes.io/amd-gpu: "true"
