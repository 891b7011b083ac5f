# Merge this into your own config, and fill in the two receivers. One fault can raise several alerts: a lost GPU also
# logs an Xid and takes its peers' links down. The exporter chooses the alert that goes to the pager, and alerts.yml
# gives the others the label `follows`.
route:
  receiver: tickets
  group_by: [instance]
  group_wait: 45s
  routes:
    # Caches on many nodes fail together when their file server does, so these are grouped across the fleet.
    - matchers: [alertname="JitCacheHung"]
      receiver: pager
      group_by: [alertname, problem]
    - matchers: [alertname="JitCacheBroken"]
      group_by: [alertname, problem]
    # These often come from a network, an image or a config that the nodes share.
    - matchers: [alertname=~"GpuExporterDown|GpuHealthRuleFailing|GpuNodeDoctorError|CufftPlansSlow|CufftProbeFailing"]
      group_by: [alertname, check]
    # These two usually fire together, and often on many nodes, so they share one ticket.
    - matchers: [alertname=~"GpuExporterBlind|GpuVerdictUnknown"]
      group_by: [component]
    # This alert is for the job's owner. Give it a receiver that can reach them by the label user, account or namespace.
    - matchers: [alertname="GpuJobStalled"]
      group_by: [alertname, slurm_job, namespace, pod]
    # Each rack is notified separately.
    - matchers: [alertname="NvlinkDomainOutage"]
      receiver: pager
      group_by: [alertname, nvlink_domain]
    - matchers: [alertname="NvlinkDomainNeedsWatching"]
      group_by: [alertname, nvlink_domain]
    - matchers: [component="gpunode", severity="critical", follows=""]
      receiver: pager
      # Alertmanager resends a group whenever a member fires or resolves, so each alert for the pager has its own group.
      group_by: [instance, gpu, finding]

receivers:
  - name: pager
  - name: tickets

# A critical alert may be its incident's only notification, so only warnings are inhibited.
inhibit_rules:
  - source_matchers: [alertname=~"GpuUnresponsive|XgmiUncorrectableErrors|GpuEccUncorrectable|GpuLinkDown"]
    target_matchers: [alertname=~"GpuEccCorrectedRising|XgmiCorrectedErrorsRising|CufftProbeFailing"]
    equal: [instance, gpu]
  - source_matchers: [alertname=~"GpuMissing|GpuUnresponsive"]
    target_matchers: [alertname="GpuExporterBlind"]
    equal: [instance]
  - source_matchers: [alertname="GpuThermalSlowdown"]
    target_matchers: [alertname="GpuStraggler"]
    equal: [instance, gpu]
  # The cuFFT probe uses the exporter's own cache, so a fault in that cache explains slow plans.
  - source_matchers: [alertname=~"JitCacheHung|JitCacheBroken", cache="self:cuda"]
    target_matchers: [alertname="CufftPlansSlow"]
    equal: [instance]
