# OpenShift, with NVIDIA's GPU Operator. Pod Security level: privileged.
# Unless you add restricted.yaml, grant that level to the service account:
#   oc adm policy add-scc-to-user privileged -z gpunode-exporter
# For AMD, use amd-gpu-operator.yaml instead. Copy serviceAccount and podSecurityContext from here, and run that command.
vendor: nvidia

nodeSelector:
  nvidia.com/gpu.present: "true"

serviceAccount:
  create: true
  name: gpunode-exporter

# SELinux keeps a container of any other type out of the host's folders.
podSecurityContext:
  seLinuxOptions: {type: spc_t}
