# EKS, with the Amazon Linux 2023 NVIDIA AMI. Pod Security level: privileged.
vendor: nvidia

# NVIDIA's runtime is the node's default, and there is no RuntimeClass.
nvidia:
  runtimeClassName: ""

# AMIs from before 2026 do not set this label. If you use one, add the label to the node group.
nodeSelector:
  nvidia.com/gpu.present: "true"

# Bottlerocket gives no GPU to an unprivileged container that has not reserved one. If you use restricted.yaml there, add:
# securityContext: {capabilities: {add: [SYS_ADMIN]}}
