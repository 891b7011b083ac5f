# Values for the exporter's chart, for use with Karpenter on AWS. Pass this file to `helm install -f` after eks.yaml.
# In Karpenter's own chart, set settings.featureGates.nodeRepair=true.
# Karpenter deletes a node, without draining it, once AcceleratedHardwareReady has been False for 10 minutes. It deletes
# none while more than 20% of the pool is unhealthy.
# EKS's node monitoring agent writes the same condition, so do not run that agent on these nodes.
nodeConditions:
  enabled: true
config:
  kubernetes:
    ready_condition: AcceleratedHardwareReady
