# AMD's GPU operator taints, drains, reboots and tests a node while one of these conditions is True.
# Its workflow fails if the condition is not False within 15 minutes of the test, so a fault that only
# `gpunode-exporter ack` can clear leaves the node tainted.
# Apply this file with `kubectl apply -f`, and name the ConfigMap in your DeviceConfig. Also limit how many nodes are
# repaired at once, because the operator has no limit by default:
#   spec:
#     remediationWorkflow: {enable: true, config: {name: gpunode-remediation}, maxParallelWorkflows: 2}
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpunode-remediation
  # The DeviceConfig's namespace.
  namespace: kube-amd-gpu
data:
  workflow: |
    - nodeCondition: GPUNeedsReboot
      workflowTemplate: default-template
      validationTestsProfile: {framework: RVS, recipe: gst_single, iterations: 1, stopOnFailure: true, timeoutSeconds: 1800}
      physicalActionNeeded: false
      notifyTestFailureMessage: The test failed after a reboot. Run gpunode-exporter history in the exporter pod.
      recoveryPolicy: {maxAllowedRunsPerWindow: 2, windowSize: 24h}
    - nodeCondition: GPUNeedsReplacement
      workflowTemplate: default-template
      validationTestsProfile: {framework: RVS, recipe: gst_single, iterations: 1, stopOnFailure: true, timeoutSeconds: 1800}
      # The workflow waits for a person. Replace the card, or run `gpunode-exporter ack`, before you resume the workflow.
      physicalActionNeeded: true
      notifyRemediationMessage: Save the output of gpunode-exporter evidence, and replace the GPU that the condition names.
      notifyTestFailureMessage: The test failed after the replacement.
      recoveryPolicy: {maxAllowedRunsPerWindow: 2, windowSize: 24h}
