# For NVIDIA's GPU Operator with its NRI plugin on, in which case there is no RuntimeClass.
# Pass this file after gpu-operator.yaml or openshift.yaml.
# Install in the operator's namespace, or add yours to the toolkit's NRI_MANAGEMENT_CDI_DEVICE_NAMESPACES.
# Otherwise the pod starts, and silently gets no driver.
nvidia:
  runtimeClassName: ""

podAnnotations:
  nvidia.cdi.k8s.io/container.exporter: management.nvidia.com/gpu=all
