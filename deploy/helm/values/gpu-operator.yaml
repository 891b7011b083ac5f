# NVIDIA's GPU Operator, with its `nvidia` RuntimeClass. Pod Security level: privileged.
vendor: nvidia

nodeSelector:
  nvidia.com/gpu.present: "true"
  # With GPU Operator 26.7 or later, uncomment the line below. The pod leaves before a driver upgrade either way, but the
  # operator waits only for pods that have this label in their nodeSelector. Older operators do not set the label, so
  # no pod would run.
  # nvidia.com/gpu.deploy.client: "true"
