# Merge this into your own config. One fault shows in several ways: a lost GPU is also an Xid, and a link down on each
# of its peers. So the likeliest cause silences its effects on that node.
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
  - source_matchers: [alertname="GpuMissing"]
    target_matchers: [alertname=~"GpuUnresponsive|GpuSeriousXid|XgmiUncorrectableErrors|GpuEccUncorrectable|GpuLinkDown|GpuNeedsAction|GpuExporterBlind"]
    equal: [instance]
  - source_matchers: [alertname="GpuSeriousXid"]
    target_matchers: [alertname=~"GpuUnresponsive|GpuEccUncorrectable|GpuLinkDown|GpuNeedsAction"]
    equal: [instance]
  - source_matchers: [alertname="GpuUnresponsive"]
    target_matchers: [alertname=~"GpuLinkDown|GpuNeedsAction|GpuExporterBlind|CufftProbeFailing"]
    equal: [instance]
  - source_matchers: [alertname="XgmiUncorrectableErrors"]
    target_matchers: [alertname=~"GpuLinkDown|GpuNeedsAction|XgmiCorrectedErrorsRising"]
    equal: [instance]
  - source_matchers: [alertname=~"GpuEccUncorrectable|GpuLinkDown"]
    target_matchers: [alertname=~"GpuNeedsAction|GpuEccCorrectedRising"]
    equal: [instance]
  - source_matchers: [alertname=~"JitCacheHung|JitCacheBroken"]
    target_matchers: [alertname="CufftPlansSlow"]
    equal: [instance]
