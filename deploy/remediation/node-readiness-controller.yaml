# node-readiness-controller keeps new pods off a node unless GPUUnhealthy is False. Running pods stay.
# An Unknown condition taints the node too, and the controller has no limit on how many nodes it taints.
# Apply this file with `kubectl apply -f`.
apiVersion: readiness.node.x-k8s.io/v1alpha1
kind: NodeReadinessRule
metadata:
  name: gpu-unhealthy
spec:
  nodeSelector:
    matchLabels:
      nvidia.com/gpu.present: "true"
  enforcementMode: continuous
  conditions:
    # With defaultStatus, a node that has no such condition yet is not tainted.
    - {type: GPUUnhealthy, requiredStatus: "False", defaultStatus: "False"}
  # The exporter's chart tolerates this key. If you change the key, add yours to the chart's `tolerations`, or a new pod
  # cannot start and clear the condition. The pods that install the driver and the container toolkit must tolerate the
  # taint too, or the verdict can stay unknown.
  taint: {key: readiness.k8s.io/gpu-unhealthy, effect: NoSchedule}
