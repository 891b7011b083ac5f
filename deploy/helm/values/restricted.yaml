# For sites that want only metrics. Pass this file after your platform's. Pod Security level: restricted.
# The pod misses faults that only the kernel log shows, forgets its findings when it is replaced, and has no RDMA
# counters. Do not take nodes out of service on its verdict; the chart refuses nodeConditions.enabled with this file.
kernelLog: false
stateHostPath: ""
hostNetwork: false

# Removes the SELinux type that openshift.yaml sets. No uid is set either, so that OpenShift's restricted-v2 can choose one.
podSecurityContext:
  seLinuxOptions: null
