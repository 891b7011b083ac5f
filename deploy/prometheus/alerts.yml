# Each rule serves both vendors. The GPU alerts follow the exporter's findings, so they share its thresholds, end with
# `ack`, and stay quiet during a pause.
groups:
  - name: gpunode-alerts
    rules:
      - alert: GpuMissing
        expr: >-
          gpunode_finding_start_timestamp_seconds{action!="watch", finding=~"gpu_missing|fell_off_bus|gpus_too_few"}
        labels: {severity: critical, component: gpunode}
        annotations:
          summary: "{{ with $labels.gpu }}GPU {{ . }}{{ else }}A GPU{{ end }} on {{ $labels.instance }} is missing"
          runbook: docs/runbook.md#gpumissing

      - alert: GpuUnresponsive
        expr: >-
          gpunode_finding_start_timestamp_seconds{action!="watch", finding="gpu_unresponsive"}
        labels: {severity: critical, component: gpunode}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} does not answer"
          runbook: docs/runbook.md#gpuunresponsive

      - alert: GpuSeriousXid
        expr: >-
          gpunode_finding_start_timestamp_seconds{action!="watch", finding="xid_serious"}
        labels: {severity: critical, component: gpunode}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} had an Xid that calls for {{ $labels.action }}"
          runbook: docs/runbook.md#gpuseriousxid

      - alert: XgmiUncorrectableErrors
        expr: >-
          gpunode_finding_start_timestamp_seconds{action!="watch", finding="xgmi_uncorrectable"}
        labels: {severity: critical, component: gpunode}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} has uncorrectable XGMI errors"
          runbook: docs/runbook.md#xgmiuncorrectableerrors

      - alert: GpuEccUncorrectable
        expr: >-
          gpunode_finding_start_timestamp_seconds{action!="watch", finding=~"ecc_uncorrectable|repair_failed"}
        labels: {severity: critical, component: gpunode}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} has uncorrectable memory errors"
          runbook: docs/runbook.md#gpueccuncorrectable

      - alert: GpuLinkDown
        expr: >-
          gpunode_finding_start_timestamp_seconds{action!="watch", finding="link_down"}
        for: 1m
        labels: {severity: critical, component: gpunode}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} has a link down"
          runbook: docs/runbook.md#gpulinkdown

      - alert: GpuThermalSlowdown
        expr: >-
          gpunode_finding_start_timestamp_seconds{finding=~"thermal_slowdown|power_brake"}
        labels: {severity: warning, component: gpunode}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} is slowed down ({{ $labels.finding }})"
          runbook: docs/runbook.md#gputhermalslowdown

      - alert: GpuNeedsAction
        expr: >-
          gpunode_finding_start_timestamp_seconds{action!="watch", finding!~"thermal_slowdown|power_brake",
          finding!~"gpu_missing|fell_off_bus|gpus_too_few|gpu_unresponsive|xid_serious|xgmi_uncorrectable|ecc_uncorrectable|repair_failed|link_down"}
        for: 2m
        labels: {severity: critical, component: gpunode}
        annotations:
          summary: "{{ with $labels.gpu }}GPU {{ . }} on {{ end }}{{ $labels.instance }} calls for {{ $labels.action }}: {{ $labels.finding }}"
          runbook: docs/runbook.md#gpuneedsaction

      - alert: GpuFaultWatched
        expr: >-
          gpunode_finding_start_timestamp_seconds{action="watch",
          finding=~"gpu_missing|fell_off_bus|gpus_too_few|gpu_unresponsive|xid_serious|xgmi_uncorrectable|ecc_uncorrectable|repair_failed|link_down"}
        for: 2m
        labels: {severity: warning, component: gpunode}
        annotations:
          summary: "{{ with $labels.gpu }}GPU {{ . }} on {{ end }}{{ $labels.instance }} has {{ $labels.finding }}, which is set to watch"
          runbook: docs/runbook.md#gpufaultwatched

      - alert: XgmiCorrectedErrorsRising
        expr: >-
          gpunode_finding_start_timestamp_seconds{finding="xgmi_corrected_rising"}
        labels: {severity: warning, component: gpunode}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} has rising corrected XGMI errors"
          runbook: docs/runbook.md#xgmicorrectederrorsrising

      - alert: GpuEccCorrectedRising
        expr: >-
          gpunode_finding_start_timestamp_seconds{finding="ecc_corrected_rising"}
        labels: {severity: warning, component: gpunode}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} has rising corrected memory errors"
          runbook: docs/runbook.md#gpuecccorrectedrising

      - alert: JitCacheHung
        expr: >-
          gpunode_jit_cache_problem{problem=~"unresponsive|lock_stuck"} == 1
        for: 5m
        labels: {severity: critical, component: gpunode}
        annotations:
          summary: "The JIT cache {{ $labels.cache }} on {{ $labels.instance }} hangs new GPU processes"
          runbook: docs/runbook.md#jitcachehung

      - alert: JitCacheBroken
        expr: >-
          gpunode_jit_cache_problem{problem!~"unresponsive|lock_stuck|disabled|network_filesystem"} == 1
        for: 15m
        labels: {severity: warning, component: gpunode}
        annotations:
          summary: "The JIT cache {{ $labels.cache }} on {{ $labels.instance }} does not work: {{ $labels.problem }}"
          runbook: docs/runbook.md#jitcachebroken

      - alert: CufftPlansSlow
        expr: >-
          gpunode_cufft_plan_duration_seconds{cache="warm"}
          > ignoring (cache) gpunode_cufft_plan_slow_threshold_seconds
        for: 1m
        labels: {severity: warning, component: gpunode}
        annotations:
          summary: "cuFFT plans on GPU {{ $labels.gpu }} on {{ $labels.instance }} take {{ $value | humanizeDuration }}"
          runbook: docs/runbook.md#cufftplansslow

      - alert: CufftProbeFailing
        expr: >-
          gpunode_cufft_probe_outcome_info{outcome="failed"}
          and on (job, instance, gpu) gpunode_cufft_probe_failures_total >= 3
        for: 30m
        labels: {severity: warning, component: gpunode}
        annotations:
          summary: "The cuFFT probe on GPU {{ $labels.gpu }} on {{ $labels.instance }} keeps failing at {{ $labels.stage }}: {{ $labels.reason }}"
          runbook: docs/runbook.md#cufftprobefailing

      - alert: GpuNodeDoctorError
        expr: >-
          gpunode_check_status{check=~"cuda_driver|hf_cache_writable|python_environment|torch_build|torch_kernels|torch_cuda_version|flash_attention|model_files"} == 2
        for: 10m
        labels: {severity: warning, component: gpunode}
        annotations:
          summary: "The check {{ $labels.check }} fails on {{ $labels.instance }}"
          runbook: docs/runbook.md#gpunodedoctorerror

      - alert: GpuExporterBlind
        expr: >-
          gpunode_gpus_usable < gpunode_gpus_expected or on (job, instance) gpunode_collector_up == 0
        for: 5m
        labels: {severity: warning, component: gpunode}
        annotations:
          summary: "The exporter on {{ $labels.instance }} cannot read all of its GPUs"
          runbook: docs/runbook.md#gpuexporterblind

      - alert: GpuExporterDown
        expr: >-
          up{job="gpunode"} == 0
        for: 5m
        labels: {severity: warning, component: gpunode}
        annotations:
          summary: "The exporter on {{ $labels.instance }} does not answer"
          runbook: docs/runbook.md#gpuexporterdown

      - alert: GpuExporterAbsent
        expr: >-
          absent(up{job="gpunode"})
        for: 10m
        labels: {severity: warning, component: gpunode}
        annotations:
          summary: "Prometheus scrapes no gpunode-exporter at all"
          runbook: docs/runbook.md#gpuexporterabsent
