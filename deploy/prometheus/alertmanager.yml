# Merge this into your own config. One fault shows in several ways: a lost GPU is also an Xid, and a link down on each
# of its peers. The exporter picks the one that pages, and alerts.yml gives the others the label `follows`.
route:
  receiver: tickets
  group_by: [instance]
  group_wait: 45s
  routes:
    # Caches fail with the file server that the nodes share, so these are grouped across the fleet.
    - matchers: [alertname="JitCacheHung"]
      receiver: pager
      group_by: [alertname, problem]
    - matchers: [alertname="JitCacheBroken"]
      group_by: [alertname, problem]
    # These often come from a network, an image or a config that the nodes share.
    - matchers: [alertname=~"GpuExporterDown|GpuHealthRuleFailing|GpuNodeDoctorError|CufftPlansSlow|CufftProbeFailing"]
      group_by: [alertname, check]
    # So do these two, which come together.
    - matchers: [alertname=~"GpuExporterBlind|GpuVerdictUnknown"]
      group_by: [component]
    # This is for the job's owner. Give it a receiver that can reach them by the label user, account or namespace.
    - matchers: [alertname="GpuJobStalled"]
      group_by: [alertname, slurm_job, namespace, pod]
    # Each rack has its own page, and its own ticket.
    - matchers: [alertname="NvlinkDomainOutage"]
      receiver: pager
      group_by: [alertname, nvlink_domain]
    - matchers: [alertname="NvlinkDomainNeedsWatching"]
      group_by: [alertname, nvlink_domain]
    - matchers: [component="gpunode", severity="critical", follows=""]
      receiver: pager
      # A group is sent again whenever a member begins or ends, so each page has its own.
      group_by: [instance, gpu, finding]

receivers:
  - name: pager
  - name: tickets

# A critical alert may be its incident's only page, so only warnings are inhibited.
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
  # The probe uses the exporter's own cache.
  - source_matchers: [alertname=~"JitCacheHung|JitCacheBroken", cache="self:cuda"]
    target_matchers: [alertname="CufftPlansSlow"]
    equal: [instance]
