# Merge this into your own config. One fault shows in several ways: a lost GPU is also an Xid, and a link down on each
# of its peers. So a node's alerts are sent together, and the likeliest cause silences its effects.
route:
  receiver: tickets
  group_by: [instance]
  # Time for a cause to arrive before its effects are sent.
  group_wait: 45s
  routes:
    - matchers: [component="gpunode", severity="critical"]
      receiver: pager

receivers:
  - name: pager
  - name: tickets

inhibit_rules:
  # On the same GPU only, so that an old fault does not hide a new one on another.
  - source_matchers: [alertname="GpuMissing"]
    target_matchers: [alertname=~"GpuUnresponsive|GpuSeriousXid|XgmiUncorrectableErrors|GpuEccUncorrectable|GpuNeedsAction"]
    equal: [instance, gpu]
  - source_matchers: [alertname="GpuSeriousXid"]
    target_matchers: [alertname=~"GpuUnresponsive|GpuEccUncorrectable|GpuLinkDown|GpuNeedsAction"]
    equal: [instance, gpu]
  - source_matchers: [alertname=~"GpuUnresponsive|XgmiUncorrectableErrors|GpuEccUncorrectable|GpuLinkDown"]
    target_matchers: [alertname=~"GpuNeedsAction|GpuEccCorrectedRising|XgmiCorrectedErrorsRising|CufftProbeFailing"]
    equal: [instance, gpu]
  # These effects show on the rest of the node.
  - source_matchers: [alertname=~"GpuMissing|GpuUnresponsive"]
    target_matchers: [alertname=~"GpuLinkDown|GpuExporterBlind"]
    equal: [instance]
  - source_matchers: [alertname="XgmiUncorrectableErrors"]
    target_matchers: [alertname="GpuLinkDown"]
    equal: [instance]
  # The probe uses the exporter's own cache.
  - source_matchers: [alertname=~"JitCacheHung|JitCacheBroken", cache="self:cuda"]
    target_matchers: [alertname="CufftPlansSlow"]
    equal: [instance]
