# With this rule, Self Node Remediation reboots a node whose own hardware needs a reset or a reboot.
# The rule ignores GPUUnhealthy, because a network outage sets that condition too, and a reboot would not fix it.
# Apply this file with `kubectl apply -f`.
apiVersion: remediation.medik8s.io/v1alpha1
kind: NodeHealthCheck
metadata:
  name: gpu-needs-reboot
spec:
  selector:
    matchLabels:
      nvidia.com/gpu.present: "true"
  minHealthy: 80%
  unhealthyConditions:
    - {type: GPUNeedsReboot, status: "True", duration: 60s}
  remediationTemplate:
    apiVersion: self-node-remediation.medik8s.io/v1alpha1
    kind: SelfNodeRemediationTemplate
    # The namespace in which Self Node Remediation is installed.
    namespace: openshift-workload-availability
    name: self-node-remediation-automatic-strategy-template
