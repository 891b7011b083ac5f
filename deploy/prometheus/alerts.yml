# Alerts for AMD and NVIDIA nodes. Most report a finding of the exporter, so they use its thresholds, resolve on `ack`,
# and are silent during a pause. The first two groups are alerts, and the rest are recording rules that the alerts read.
# Details that can change, such as a GPU's owner, are looked up in annotations, because a changed label would create a
# new alert. runbook.yml sets the address in every runbook_url.
groups:
  - name: gpunode-alerts
    rules:
      - alert: GpuMissing
        expr: >-
          finding:gpunode_fault_start_seconds:alerted{finding=~"gpu_missing|fell_off_bus|gpus_too_few"}
        labels: {severity: critical, component: gpunode}
        annotations:
          summary: "{{ with $labels.gpu }}GPU {{ . }}{{ else }}A GPU{{ end }} on {{ $labels.instance }} is missing"
          # All alerts for findings share this description; docs/guides/monitoring.md has an example. Each block below
          # looks up one kind of line, and omits it if the query finds nothing. $value is the time at which the finding
          # began.
          description: &finding |-
            {{- $node := printf "job=%q, instance=%q" $labels.job $labels.instance }}
            {{- $gpu := printf "%s, gpu=%q" $node $labels.gpu }}
            {{- $incident := false -}}

            Node: {{ $labels.instance }}
            {{- with $labels.gpu }}
            GPU: {{ . }}
            {{- end }}

            {{- $alike := printf "job=%q, finding=%q, action=%q, follows=%q" $labels.job $labels.finding $labels.action $labels.follows }}
            {{- with printf "finding:gpunode_widespread_tickets:count{%s}" $alike | query }}
            Cause: {{ $labels.finding }}
            Calls for: {{ $labels.action }}
            Similar alerts in the fleet: {{ . | first | value }}, so the serial, Xids and owners are omitted
            {{- else }}

            {{- /* If the node cannot be scraped, use the last serial that it reported. */}}
            {{- $serial := printf "gpu:gpunode_serial:group{%s}" $gpu }}
            {{- range or (query $serial) (printf "topk(1, max_over_time(timestamp(%s)[1d:1m])) and on () up{%s} == 0" $serial $node | query) }}
            Serial: {{ .Labels.serial }}
            {{- end }}

            {{- /* The exporter describes the incident. If the node cannot be scraped, use its last description. */}}
            {{- $words := printf "gpunode_finding_incident_info{%s, finding=%q}" $gpu $labels.finding }}
            {{- with or (query $words) (printf "topk(1, max_over_time(timestamp(%s)[1d:1m])) and on () up{%s} == 0" $words $node | query) }}
            {{- $incident = first . }}
            {{ if eq $incident.Labels.role "effect" }}Part of{{ else }}Incident{{ end }}: {{ $incident.Labels.cause }}
            Affects: {{ $incident.Labels.affects }}
            {{- end }}

            {{- range printf "finding:gpunode_device:group{%s, finding=%q}" $gpu $labels.finding | query | sortByLabel "device" }}
            Device: {{ .Labels.device }}
            {{- end }}

            {{- $xids := printf "gpu:gpunode_harmful_xid_timestamp_seconds:max{%s} > %f - 300" $gpu $value | query }}
            Cause: {{ $labels.finding }}{{ range $xids | sortByLabel "xid" }}, Xid {{ .Labels.xid }}{{ end }}

            {{- /* health.xids can make any code the cause. */}}
            {{- if and (match "^xid_" $labels.finding) (not $xids) }}
            {{- with printf "group by (xid) (gpunode_xid_errors_total{%s} > 0)" $gpu | query | sortByLabel "xid" }}
            Xids since the boot:{{ range . }} {{ .Labels.xid }}{{ end }}
            {{- end }}{{ end }}

            {{- /* An alert keeps the action that it began with, but the node may since have got worse. */}}
            Calls for: {{ $labels.action }}
            {{- with printf "gpunode_node_action{%s, action!~'none|watch|%s'} == 1" $node $labels.action | query }}
            The node now calls for: {{ . | first | label "action" }}
            {{- end }}

            {{- /* A fault often ends its job, so the owners in the 2 minutes before it are named too. */}}
            {{- $owners := printf "owner_gpu:gpunode_owner:group{%s}" $gpu }}
            {{- range query $owners | sortByLabel "owner" }}
            Owner: {{ .Labels.owner }}
            {{- end }}
            {{- range printf "last_over_time(%s[2m] @ %f) unless %s" $owners $value $owners | query | sortByLabel "owner" }}
            Earlier owner: {{ .Labels.owner }}
            {{- end }}

            {{- end }}{{/* of the lookups that a widespread ticket skips */}}

            {{- if $incident }}
            Next step: {{ $incident.Labels.next_step }}
            {{- else }}
            {{- $usual := printf "finding:gpunode_next_step:info{action=%q, finding=%q}" $labels.action $labels.finding }}
            {{- $general := printf "finding:gpunode_next_step:info{action=%q, finding=''}" $labels.action }}
            {{- with or (query $usual) (query $general) }}
            Next step: {{ . | first | label "step" | reReplaceAll "ADDRESS" (or $labels.gpu "ADDRESS") }}
            {{- end }}{{ end }}
            For the evidence and the exact step, run on the node: gpunode-exporter doctor --url localhost:19835
          runbook: docs/runbook.md#gpumissing
          runbook_url: '{{ with query "gpunode:runbook:info" }}{{ . | first | label "url" }}{{ else }}docs/runbook.md{{ end }}#gpumissing'

      - alert: GpuUnresponsive
        expr: >-
          finding:gpunode_fault_start_seconds:alerted{finding="gpu_unresponsive"}
        labels: {severity: critical, component: gpunode}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} does not answer"
          description: *finding
          runbook: docs/runbook.md#gpuunresponsive
          runbook_url: '{{ with query "gpunode:runbook:info" }}{{ . | first | label "url" }}{{ else }}docs/runbook.md{{ end }}#gpuunresponsive'

      - alert: GpuSeriousXid
        expr: >-
          finding:gpunode_fault_start_seconds:alerted{finding="xid_serious"}
        labels: {severity: critical, component: gpunode}
        annotations:
          summary: >-
            {{ with printf "gpunode_finding_incident_info{job=%q, instance=%q, gpu=%q, finding=%q, role=~'cause'}" $labels.job $labels.instance $labels.gpu $labels.finding | query -}}
            {{ $labels.instance }}: {{ . | first | label "cause" }}, which calls for {{ $labels.action }}
            {{- else }}GPU {{ $labels.gpu }} on {{ $labels.instance }} had an Xid that calls for {{ $labels.action }}{{ end }}
          description: *finding
          runbook: docs/runbook.md#gpuseriousxid
          runbook_url: '{{ with query "gpunode:runbook:info" }}{{ . | first | label "url" }}{{ else }}docs/runbook.md{{ end }}#gpuseriousxid'

      - alert: XgmiUncorrectableErrors
        expr: >-
          finding:gpunode_fault_start_seconds:alerted{finding="xgmi_uncorrectable"}
        labels: {severity: critical, component: gpunode}
        annotations:
          summary: >-
            {{ with printf "gpunode_finding_incident_info{job=%q, instance=%q, gpu=%q, finding=%q, role=~'link.*'}" $labels.job $labels.instance $labels.gpu $labels.finding | query -}}
            {{ $labels.instance }}: {{ . | first | label "cause" }}; suspect the link, not the GPUs
            {{- else }}GPU {{ $labels.gpu }} on {{ $labels.instance }} has uncorrectable XGMI errors{{ end }}
          description: *finding
          runbook: docs/runbook.md#xgmiuncorrectableerrors
          runbook_url: '{{ with query "gpunode:runbook:info" }}{{ . | first | label "url" }}{{ else }}docs/runbook.md{{ end }}#xgmiuncorrectableerrors'

      - alert: GpuEccUncorrectable
        expr: >-
          finding:gpunode_fault_start_seconds:alerted{finding=~"ecc_uncorrectable|repair_failed"}
        labels: {severity: critical, component: gpunode}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} has uncorrectable memory errors"
          description: *finding
          runbook: docs/runbook.md#gpueccuncorrectable
          runbook_url: '{{ with query "gpunode:runbook:info" }}{{ . | first | label "url" }}{{ else }}docs/runbook.md{{ end }}#gpueccuncorrectable'

      - alert: GpuLinkDown
        expr: >-
          finding:gpunode_fault_start_seconds:alerted{finding="link_down"}
        labels: {severity: critical, component: gpunode}
        annotations:
          summary: >-
            {{ with printf "gpunode_finding_incident_info{job=%q, instance=%q, gpu=%q, finding=%q, role=~'link.*'}" $labels.job $labels.instance $labels.gpu $labels.finding | query -}}
            {{ $labels.instance }}: {{ . | first | label "cause" }}; suspect the link, not the GPUs
            {{- else }}GPU {{ $labels.gpu }} on {{ $labels.instance }} has a link down{{ end }}
          description: *finding
          runbook: docs/runbook.md#gpulinkdown
          runbook_url: '{{ with query "gpunode:runbook:info" }}{{ . | first | label "url" }}{{ else }}docs/runbook.md{{ end }}#gpulinkdown'

      - alert: NvswitchFault
        expr: >-
          finding:gpunode_fault_start_seconds:alerted{finding=~"sxid_.*|nvswitch_missing"}
        labels: {severity: critical, component: gpunode}
        annotations:
          summary: >-
            An NVSwitch of {{ $labels.instance }} calls for {{ $labels.action }}: {{ $labels.finding }}
            {{- $node := printf "job=%q, instance=%q" $labels.job $labels.instance }}
            {{- if eq $labels.finding "nvswitch_missing" }}
            {{- range printf "finding:gpunode_device:group{%s, finding=%q}" $node $labels.finding | query | sortByLabel "device" }}; {{ .Labels.device }}{{ end }}
            {{- else }}
            {{- range printf "group by (device, sxid) (gpunode_sxid_errors_total{%s})" $node | query | sortByLabel "sxid" }}; SXid {{ .Labels.sxid }} on {{ .Labels.device }}{{ end }}
            {{- end }}
          description: *finding
          runbook: docs/runbook.md#nvswitchfault
          runbook_url: '{{ with query "gpunode:runbook:info" }}{{ . | first | label "url" }}{{ else }}docs/runbook.md{{ end }}#nvswitchfault'

      - alert: PcieFault
        expr: >-
          finding:gpunode_fault_start_seconds:alerted{finding=~"pcie_fatal_error|pcie_path_.*|pcie_errors_rising"}
        labels: {severity: critical, component: gpunode}
        annotations:
          summary: >-
            PCIe {{ with $labels.gpu }}of GPU {{ . }} {{ end }}on {{ $labels.instance }} calls for {{ $labels.action }}: {{ $labels.finding }}
            {{- $node := printf "job=%q, instance=%q" $labels.job $labels.instance }}
            {{- if not $labels.gpu }}
            {{- range printf "finding:gpunode_device:group{%s, finding=%q}" $node $labels.finding | query | sortByLabel "device" }}; {{ .Labels.device }}{{ end }}
            {{- end }}
          description: *finding
          runbook: docs/runbook.md#pciefault
          runbook_url: '{{ with query "gpunode:runbook:info" }}{{ . | first | label "url" }}{{ else }}docs/runbook.md{{ end }}#pciefault'

      - alert: RdmaCardFault
        expr: >-
          finding:gpunode_fault_start_seconds:alerted{finding=~"rdma_card_missing|rdma_firmware_stopped"}
        labels: {severity: critical, component: gpunode}
        annotations:
          summary: >-
            An RDMA card of {{ $labels.instance }} calls for {{ $labels.action }}: {{ $labels.finding }}
            {{- $node := printf "job=%q, instance=%q" $labels.job $labels.instance }}
            {{- range printf "finding:gpunode_device:group{%s, finding=%q}" $node $labels.finding | query | sortByLabel "device" }}; {{ .Labels.device }}{{ end }}
          description: *finding
          runbook: docs/runbook.md#rdmacardfault
          runbook_url: '{{ with query "gpunode:runbook:info" }}{{ . | first | label "url" }}{{ else }}docs/runbook.md{{ end }}#rdmacardfault'

      # The only label is the job, so this stays one alert while the set of nodes changes. It keeps firing for 5 minutes
      # after the outage, so that a switch that restarts twice sends one notification.
      - alert: RdmaFabricOutage
        expr: >-
          max_over_time(job:gpunode_rdma_outage_nodes:count[5m])
        labels: {severity: critical, component: gpunode}
        annotations:
          summary: >-
            RDMA ports failed together on {{ $value }} nodes, which suggests a switch or the subnet manager
            {{- range printf "topk(5, group by (instance) (finding:gpunode_rdma_fault_start_seconds:shared{job=%q, action!='watch'}))" $labels.job | query | sortByLabel "instance" }}; {{ .Labels.instance }}{{ end }}
          description: |-
            Next step: Restore the switch or the subnet manager. The nodes need no repair. To see a node's ports, run gpunode-exporter health on it.
            Query for all the nodes: finding:gpunode_rdma_fault_start_seconds:shared
          runbook: docs/runbook.md#rdmafabricoutage
          runbook_url: '{{ with query "gpunode:runbook:info" }}{{ . | first | label "url" }}{{ else }}docs/runbook.md{{ end }}#rdmafabricoutage'

      # There is one alert for each rack. It keeps firing for 5 minutes after the outage.
      - alert: NvlinkDomainOutage
        expr: >-
          max_over_time(nvlink_domain:gpunode_outage_nodes:count[5m])
        labels: {severity: critical, component: gpunode}
        annotations:
          summary: >-
            NVLink failed together on {{ $value }} nodes of the domain {{ $labels.nvlink_domain }}, which suggests a switch tray
            {{- range printf "topk(5, group by (instance) (finding:gpunode_nvlink_fault_start_seconds:shared{job=%q, nvlink_domain=%q, action!='watch'}))" $labels.job $labels.nvlink_domain | query | sortByLabel "instance" }}; {{ .Labels.instance }}{{ end }}
          description: |-
            Next step: Restore the rack's NVLink switch tray or its fabric manager first. Then run gpunode-exporter status on each node that is still drained, and follow its next step.
            Query for all the nodes: finding:gpunode_nvlink_fault_start_seconds:shared
          runbook: docs/runbook.md#nvlinkdomainoutage
          runbook_url: '{{ with query "gpunode:runbook:info" }}{{ . | first | label "url" }}{{ else }}docs/runbook.md{{ end }}#nvlinkdomainoutage'

      - alert: GpuNeedsAction
        expr: >-
          finding:gpunode_fault_start_seconds:alerted{
          finding!~"rdma_.*|sxid_.*|nvswitch_missing|pcie_fatal_error|pcie_path_.*|pcie_errors_rising",
          finding!~"gpu_missing|fell_off_bus|gpus_too_few|gpu_unresponsive|xid_serious|xgmi_uncorrectable|ecc_uncorrectable|repair_failed|link_down"}
        labels: {severity: critical, component: gpunode}
        annotations:
          summary: >-
            {{ with printf "gpunode_finding_incident_info{job=%q, instance=%q, gpu=%q, finding=%q, role=~'cause|link.*'}" $labels.job $labels.instance $labels.gpu $labels.finding | query -}}
            {{ $labels.instance }}: {{ . | first | label "cause" }}, which calls for {{ $labels.action }}
            {{- else }}{{ with $labels.gpu }}GPU {{ . }} on {{ end }}{{ $labels.instance }} calls for {{ $labels.action }}: {{ $labels.finding }}{{ end }}
          description: *finding
          runbook: docs/runbook.md#gpuneedsaction
          runbook_url: '{{ with query "gpunode:runbook:info" }}{{ . | first | label "url" }}{{ else }}docs/runbook.md{{ end }}#gpuneedsaction'

      # Nodes can notice the same outage up to jit_cache.interval apart. Each node's wait starts 2 minutes after the
      # first node noticed, so they fire together after 5 minutes, and alertmanager.yml groups them into one
      # notification.
      - alert: JitCacheHung
        expr: >-
          gpunode_jit_cache_problem{problem=~"unresponsive|lock_stuck"} == 1
          and on (job, problem) gpunode_jit_cache_problem{problem=~"unresponsive|lock_stuck"} offset 2m == 1
        for: 3m
        labels: {severity: critical, component: gpunode}
        annotations:
          summary: "The JIT cache {{ $labels.cache }} on {{ $labels.instance }} hangs new GPU processes"
          description: |-
            Node: {{ $labels.instance }}
            Cause: {{ $labels.problem }}, in the cache {{ $labels.cache }}
            Next step: {{ if eq $labels.problem "lock_stuck" }}End the process that holds the cache's lock, which lslocks shows.
            {{- else }}Fix the cache's mount, or its file server if many nodes have this.{{ end }} You need not drain the node.
          runbook: docs/runbook.md#jitcachehung
          runbook_url: '{{ with query "gpunode:runbook:info" }}{{ . | first | label "url" }}{{ else }}docs/runbook.md{{ end }}#jitcachehung'

  # Every GPU of a fleet can have a warning at once, as when the cooling fails, and their descriptions take time to look
  # up. The warnings have their own group so that they do not delay critical alerts.
  - name: gpunode-warnings
    rules:
      - alert: GpuThermalSlowdown
        expr: >-
          gpunode_finding_start_timestamp_seconds{finding=~"thermal_slowdown|power_brake"}
        labels: {severity: warning, component: gpunode}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} is slowed down ({{ $labels.finding }})"
          description: *finding
          runbook: docs/runbook.md#gputhermalslowdown
          runbook_url: '{{ with query "gpunode:runbook:info" }}{{ . | first | label "url" }}{{ else }}docs/runbook.md{{ end }}#gputhermalslowdown'

      # This is suppressed after an outage, because links count errors as they go down and recover, and the resulting
      # finding takes `health.window` to clear.
      - alert: RdmaFabricNeedsWatching
        expr: >-
          count by (job) (group by (job, instance) (finding:gpunode_rdma_fault_start_seconds:shared{action="watch"}))
          unless on (job) max_over_time(job:gpunode_rdma_outage_nodes:count[15m])
        for: 5m
        labels: {severity: warning, component: gpunode}
        annotations:
          summary: >-
            RDMA ports degraded together on {{ $value }} nodes, which can still run jobs
            {{- range printf "topk(5, finding:gpunode_rdma_fault_start_seconds:shared{job=%q, action='watch'})" $labels.job | query | sortByLabel "instance" }}; {{ .Labels.finding }} on {{ .Labels.instance }}{{ end }}
          description: |-
            Next step: Tell your network team. You need not drain the nodes.
            Query for all the nodes: finding:gpunode_rdma_fault_start_seconds:shared
          runbook: docs/runbook.md#rdmafabricneedswatching
          runbook_url: '{{ with query "gpunode:runbook:info" }}{{ . | first | label "url" }}{{ else }}docs/runbook.md{{ end }}#rdmafabricneedswatching'

      - alert: NvlinkDomainNeedsWatching
        expr: >-
          count by (job, nvlink_domain) (
            group by (job, nvlink_domain, instance) (finding:gpunode_nvlink_fault_start_seconds:shared{action="watch"})
          )
          unless on (job, nvlink_domain) max_over_time(nvlink_domain:gpunode_outage_nodes:count[15m])
        for: 5m
        labels: {severity: warning, component: gpunode}
        annotations:
          summary: >-
            NVLink degraded together on {{ $value }} nodes of the domain {{ $labels.nvlink_domain }}, which can still run jobs
          description: |-
            Next step: Have the rack's NVLink switch trays checked. You need not drain the nodes.
            Query for all the nodes: finding:gpunode_nvlink_fault_start_seconds:shared
          runbook: docs/runbook.md#nvlinkdomainneedswatching
          runbook_url: '{{ with query "gpunode:runbook:info" }}{{ . | first | label "url" }}{{ else }}docs/runbook.md{{ end }}#nvlinkdomainneedswatching'

      # The wait keeps the first nodes to see a shared outage, and the last to recover, from alerting separately. A port
      # that was never cabled is also down, so the summary names it only if no other port is down.
      - alert: RdmaPortFault
        expr: >-
          finding:gpunode_rdma_fault_start_seconds:open unless finding:gpunode_rdma_fault_start_seconds:shared
        for: 5m
        labels: {severity: warning, component: gpunode}
        annotations:
          summary: >-
            An RDMA port of {{ $labels.instance }} calls for {{ $labels.action }}: {{ $labels.finding }}
            {{- $ports := "gpunode_rdma_port_up{%[1]s} == 0 and max_over_time(gpunode_rdma_port_up{%[1]s}[1d]) == 1 or on () gpunode_rdma_port_up{%[1]s} == 0" }}
            {{- if eq $labels.finding "rdma_port_slow" }}
            {{- $ports = "gpunode_rdma_port_capacity_bytes_per_second{%[1]s} < max_over_time(gpunode_rdma_port_capacity_bytes_per_second{%[1]s}[1d])" }}
            {{- else if eq $labels.finding "rdma_port_flapping" }}
            {{- $ports = "increase(gpunode_rdma_port_errors_total{%[1]s, error='link_downed'}[30m]) > 1 or on (device, port) resets(gpunode_rdma_port_up{%[1]s}[30m]) > 1" }}
            {{- else if eq $labels.finding "rdma_errors_rising" }}
            {{- $ports = "topk(1, sum by (device, port) (increase(gpunode_rdma_port_errors_total{%[1]s, error=~'symbol|receive|link_recovery|link_integrity'}[30m])) > 0)" }}
            {{- end }}
            {{- range printf "job=%q, instance=%q" $labels.job $labels.instance | printf $ports | query | sortByLabel "device" }}; {{ .Labels.device }} port {{ .Labels.port }}{{ end }}
          description: *finding
          runbook: docs/runbook.md#rdmaportfault
          runbook_url: '{{ with query "gpunode:runbook:info" }}{{ . | first | label "url" }}{{ else }}docs/runbook.md{{ end }}#rdmaportfault'

      - alert: DataPathNeedsWatching
        expr: >-
          gpunode_finding_start_timestamp_seconds{action="watch",
          finding=~"rdma_card_missing|rdma_firmware_stopped|sxid_.*|nvswitch_missing|pcie_fatal_error|pcie_path_.*|pcie_errors_rising"}
        for: 5m
        labels: {severity: warning, component: gpunode}
        annotations:
          summary: >-
            {{ with $labels.gpu }}GPU {{ . }} on {{ end }}{{ $labels.instance }} has {{ $labels.finding }}, and can still run jobs
            {{- $node := printf "job=%q, instance=%q" $labels.job $labels.instance }}
            {{- if match "^sxid_" $labels.finding }}
            {{- range printf "group by (device, sxid) (gpunode_sxid_errors_total{%s})" $node | query | sortByLabel "sxid" }}; SXid {{ .Labels.sxid }} on {{ .Labels.device }}{{ end }}
            {{- else if not $labels.gpu }}
            {{- range printf "finding:gpunode_device:group{%s, finding=%q}" $node $labels.finding | query | sortByLabel "device" }}; {{ .Labels.device }}{{ end }}
            {{- end }}
          description: *finding
          runbook: docs/runbook.md#datapathneedswatching
          runbook_url: '{{ with query "gpunode:runbook:info" }}{{ . | first | label "url" }}{{ else }}docs/runbook.md{{ end }}#datapathneedswatching'

      # A GPU with more work also has a lower clock, but it draws more power. The likely cause can change, so it is not
      # a label.
      - alert: GpuStraggler
        expr: >-
          gpu:gpunode_busy_clock_to_median:ratio < 0.85 and gpu:gpunode_busy_power_to_median:ratio <= 1.05
          or gpu:gpunode_busy_die_clock_to_median:ratio < 0.85
        for: 15m
        labels: {severity: warning, component: gpunode}
        annotations:
          summary: >-
            {{- $node := printf "job=%q, instance=%q" $labels.job $labels.instance }}
            {{- $gpu := printf "%s, gpu=%q" $node $labels.gpu }}
            {{- $die := printf "bottomk(1, die:gpunode_busy_clock_hertz:avg10m{%s}) and on (gpu) gpu:gpunode_busy_die_clock_to_median:ratio{%s} < 0.85" $gpu $gpu | query }}
            {{- with $die }}Die {{ . | first | label "die" }} of {{ end -}}
            GPU {{ $labels.gpu }} on {{ $labels.instance }} runs at {{ $value | humanizePercentage }} of its siblings' clock.
            {{- $dieReason := "" }}
            {{- with $die }}{{ $dieReason = printf "topk(1, rate(gpunode_gpu_die_throttle_seconds_total{%s, die=%q, reason=~'thermal|power_cap'}[10m]) > 0.1)" $gpu (. | first | label "die") | query }}{{ end }}
            {{- $siblings := printf "on (gpu) gpu:gpunode_busy_clock_hertz:avg10m{%s, model=%q}" $node $labels.model }}
            {{- $reason := printf "topk(1, avg_over_time(gpunode_gpu_throttle_active{%s, reason!~'idle|power_cap'}[10m]) > 0.1)" $gpu | query }}
            {{- $limit := printf "gpunode_gpu_power_limit_watts{%s} < scalar(quantile(0.5, gpunode_gpu_power_limit_watts{%s} and %s))" $gpu $node $siblings | query }}
            {{- $heat := printf "max(gpunode_gpu_temperature_celsius{%s} - on (sensor) group_left () quantile by (sensor) (0.5, gpunode_gpu_temperature_celsius{%s} and %s)) >= 10" $gpu $node $siblings | query }}
            {{- $capped := printf "avg_over_time(gpunode_gpu_throttle_active{%s, reason='power_cap'}[10m]) > 0.1" $gpu | query }}
            Likely cause:
            {{ if $dieReason }}the die is throttled by {{ $dieReason | first | label "reason" }}
            {{- else if $reason }}throttled by {{ $reason | first | label "reason" }}
            {{- else if $limit }}a lower power limit, of {{ $limit | first | value }} W
            {{- else if $heat }}{{ $heat | first | value | printf "%.0f" }} °C hotter than they are
            {{- else if $capped }}at its power cap, by heavier work or a less efficient chip
            {{- else }}none reported; see whether its clocks are locked{{ end }}
          description: |-
            Node: {{ $labels.instance }}
            GPU: {{ $labels.gpu }}
            {{- $gpu := printf "job=%q, instance=%q, gpu=%q" $labels.job $labels.instance $labels.gpu }}
            {{- range printf "gpu:gpunode_serial:group{%s}" $gpu | query }}
            Serial: {{ .Labels.serial }}
            {{- end }}
            {{- range printf "owner_gpu:gpunode_owner:group{%s}" $gpu | query | sortByLabel "owner" }}
            Owner: {{ .Labels.owner }}
            {{- end }}
            Next step: Check the likely cause: its cooling, its power supply, its power limit or locked clocks. If the node's GPUs run different jobs, see first whether it is slow under the next one too.
          runbook: docs/runbook.md#gpustraggler
          runbook_url: '{{ with query "gpunode:runbook:info" }}{{ . | first | label "url" }}{{ else }}docs/runbook.md{{ end }}#gpustraggler'

      # This fires once for a job, when all of its GPUs are stalled. The user and account labels are for routing.
      - alert: GpuJobStalled
        expr: >-
          (count by (job, slurm_job, namespace, pod) (job_gpu:gpunode_stalled:group)
            == count by (job, slurm_job, namespace, pod) (job_gpu:gpunode_share:max2m))
          * on (job, slurm_job, namespace, pod) group_left (user, account) sgn(topk by (job, slurm_job, namespace, pod) (1,
            3 * last_over_time(gpunode_job_info{user!="", account!=""}[2m])
            or 2 * last_over_time(gpunode_job_info{user!=""}[2m])
            or 2 * last_over_time(gpunode_job_info{account!=""}[2m])
            or group by (job, slurm_job, namespace, pod) (job_gpu:gpunode_stalled:group)))
        for: 15m
        labels: {severity: warning, component: gpunode}
        annotations:
          summary: >-
            {{ with $labels.slurm_job }}Job {{ . }}{{ else }}Pod {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.pod }}{{ end }}
            {{- with $labels.user }} of {{ . }}{{ end }} seems to hang on its {{ $value }} GPUs
          description: |-
            {{- $job := printf "job=%q, slurm_job=%q, namespace=%q, pod=%q" $labels.job $labels.slurm_job $labels.namespace $labels.pod -}}
            Cause: its GPUs are fully busy at low power and exchange no data, as in a hung collective
            {{- range printf "topk(5, group by (instance) (job_gpu:gpunode_share:max2m{%s}))" $job | query | sortByLabel "instance" }}
            Node: {{ .Labels.instance }}
            {{- end }}
            Next step: Tell the job's owner to check its output, and to cancel it if it makes no progress. You need not drain the nodes.
          runbook: docs/runbook.md#gpujobstalled
          runbook_url: '{{ with query "gpunode:runbook:info" }}{{ . | first | label "url" }}{{ else }}docs/runbook.md{{ end }}#gpujobstalled'

      # In this alert and the next two, the two ends of a link share one warning.
      - alert: GpuFaultWatched
        expr: >-
          gpunode_finding_start_timestamp_seconds{action="watch",
          finding=~"gpu_missing|fell_off_bus|gpus_too_few|gpu_unresponsive|xid_serious|xgmi_uncorrectable|ecc_uncorrectable|repair_failed|link_down"}
          unless on (job, instance, gpu, finding) gpunode_finding_incident_info{role="link_far_end"}
          unless on (job, instance, gpu, finding) finding:gpunode_nvlink_fault_start_seconds:shared
        for: 2m
        labels: {severity: warning, component: gpunode}
        annotations:
          summary: "{{ with $labels.gpu }}GPU {{ . }} on {{ end }}{{ $labels.instance }} has {{ $labels.finding }}, which is set to watch"
          description: *finding
          runbook: docs/runbook.md#gpufaultwatched
          runbook_url: '{{ with query "gpunode:runbook:info" }}{{ . | first | label "url" }}{{ else }}docs/runbook.md{{ end }}#gpufaultwatched'

      - alert: GpuNeedsWatching
        expr: >-
          gpunode_finding_start_timestamp_seconds{action="watch",
          finding!~"thermal_slowdown|power_brake|xgmi_corrected_rising|ecc_corrected_rising",
          finding!~"rdma_.*|sxid_.*|nvswitch_missing|pcie_fatal_error|pcie_path_.*|pcie_errors_rising",
          finding!~"gpu_missing|fell_off_bus|gpus_too_few|gpu_unresponsive|xid_serious|xgmi_uncorrectable|ecc_uncorrectable|repair_failed|link_down"}
          unless on (job, instance, gpu, finding) gpunode_finding_incident_info{role="link_far_end"}
          unless on (job, instance, gpu, finding) finding:gpunode_nvlink_fault_start_seconds:shared
        for: 5m
        labels: {severity: warning, component: gpunode}
        annotations:
          summary: >-
            {{ with printf "gpunode_finding_incident_info{job=%q, instance=%q, gpu=%q, finding=%q, role=~'cause|link.*'}" $labels.job $labels.instance $labels.gpu $labels.finding | query -}}
            {{ $labels.instance }}: {{ . | first | label "cause" }}. Jobs can still run
            {{- else }}{{ with $labels.gpu }}GPU {{ . }} on {{ end }}{{ $labels.instance }} has {{ $labels.finding }}, and can still run jobs{{ end }}
          description: *finding
          runbook: docs/runbook.md#gpuneedswatching
          runbook_url: '{{ with query "gpunode:runbook:info" }}{{ . | first | label "url" }}{{ else }}docs/runbook.md{{ end }}#gpuneedswatching'

      - alert: XgmiCorrectedErrorsRising
        expr: >-
          gpunode_finding_start_timestamp_seconds{action="watch", finding="xgmi_corrected_rising"}
          unless on (job, instance, gpu, finding) gpunode_finding_incident_info{role="link_far_end"}
        labels: {severity: warning, component: gpunode}
        annotations:
          summary: >-
            {{ with printf "gpunode_finding_incident_info{job=%q, instance=%q, gpu=%q, finding=%q, role=~'link.*'}" $labels.job $labels.instance $labels.gpu $labels.finding | query -}}
            {{ $labels.instance }}: {{ . | first | label "cause" }}; suspect the link, not the GPUs
            {{- else }}GPU {{ $labels.gpu }} on {{ $labels.instance }} has rising corrected XGMI errors{{ end }}
          description: *finding
          runbook: docs/runbook.md#xgmicorrectederrorsrising
          runbook_url: '{{ with query "gpunode:runbook:info" }}{{ . | first | label "url" }}{{ else }}docs/runbook.md{{ end }}#xgmicorrectederrorsrising'

      - alert: GpuEccCorrectedRising
        expr: >-
          gpunode_finding_start_timestamp_seconds{action="watch", finding="ecc_corrected_rising"}
        labels: {severity: warning, component: gpunode}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} has rising corrected memory errors"
          description: *finding
          runbook: docs/runbook.md#gpuecccorrectedrising
          runbook_url: '{{ with query "gpunode:runbook:info" }}{{ . | first | label "url" }}{{ else }}docs/runbook.md{{ end }}#gpuecccorrectedrising'

      - alert: JitCacheBroken
        expr: >-
          gpunode_jit_cache_problem{problem!~"unresponsive|lock_stuck|disabled|network_filesystem"} == 1
        for: 15m
        labels: {severity: warning, component: gpunode}
        annotations:
          summary: "The JIT cache {{ $labels.cache }} on {{ $labels.instance }} does not work: {{ $labels.problem }}"
          description: |-
            Node: {{ $labels.instance }}
            Cause: {{ $labels.problem }}, in the cache {{ $labels.cache }}
            Next step: You need not drain the node. Apply the fix of the check jit_cache_{{ $labels.problem }} in gpunode-exporter doctor --url localhost:19835
          runbook: docs/runbook.md#jitcachebroken
          runbook_url: '{{ with query "gpunode:runbook:info" }}{{ . | first | label "url" }}{{ else }}docs/runbook.md{{ end }}#jitcachebroken'

      - alert: CufftPlansSlow
        expr: >-
          gpunode_cufft_plan_duration_seconds{cache="warm"}
          > ignoring (cache) gpunode_cufft_plan_slow_threshold_seconds
        for: 1m
        labels: {severity: warning, component: gpunode}
        annotations:
          summary: "cuFFT plans on GPU {{ $labels.gpu }} on {{ $labels.instance }} take {{ $value | humanizeDuration }}"
          description: |-
            Node: {{ $labels.instance }}
            GPU: {{ $labels.gpu }}
            {{- $gpu := printf "job=%q, instance=%q, gpu=%q" $labels.job $labels.instance $labels.gpu }}
            {{- range printf "gpu:gpunode_serial:group{%s}" $gpu | query }}
            Serial: {{ .Labels.serial }}
            {{- end }}
            Cache: this timing used the exporter's own CUDA cache, not a job's.
            {{- range printf "gpunode_jit_cache_problem{job=%q, instance=%q, cache='self:cuda'} == 1" $labels.job $labels.instance | query | sortByLabel "problem" }} It has the problem {{ .Labels.problem }}.
            {{- else }} No problem is reported in it.{{ end }}
            Next step: You need not drain the node. Follow the steps of the check cufft_plan in gpunode-exporter doctor --url localhost:19835
          runbook: docs/runbook.md#cufftplansslow
          runbook_url: '{{ with query "gpunode:runbook:info" }}{{ . | first | label "url" }}{{ else }}docs/runbook.md{{ end }}#cufftplansslow'

      - alert: CufftProbeFailing
        expr: >-
          gpunode_cufft_probe_outcome_info{outcome="failed"}
          and on (job, instance, gpu) gpunode_cufft_probe_failures_total >= 3
        for: 30m
        labels: {severity: warning, component: gpunode}
        annotations:
          summary: "The cuFFT probe on GPU {{ $labels.gpu }} on {{ $labels.instance }} keeps failing at {{ $labels.stage }}: {{ $labels.reason }}"
          description: |-
            Node: {{ $labels.instance }}
            GPU: {{ $labels.gpu }}
            {{- $gpu := printf "job=%q, instance=%q, gpu=%q" $labels.job $labels.instance $labels.gpu }}
            {{- range printf "gpu:gpunode_serial:group{%s}" $gpu | query }}
            Serial: {{ .Labels.serial }}
            {{- end }}
            Next step: Follow the suggestion of the check cufft_plan in gpunode-exporter doctor --url localhost:19835
          runbook: docs/runbook.md#cufftprobefailing
          runbook_url: '{{ with query "gpunode:runbook:info" }}{{ . | first | label "url" }}{{ else }}docs/runbook.md{{ end }}#cufftprobefailing'

      - alert: GpuNodeDoctorError
        expr: >-
          gpunode_check_status{check=~"cuda_driver|hf_cache_writable|python_environment|torch_build|torch_kernels|torch_cuda_version|flash_attention|model_files"} == 2
        for: 10m
        labels: {severity: warning, component: gpunode}
        annotations:
          summary: "The check {{ $labels.check }} fails on {{ $labels.instance }}"
          description: |-
            Node: {{ $labels.instance }}
            Cause: the check {{ $labels.check }}{{ with $labels.target }}, for {{ . }}{{ end }}
            {{- if eq $labels.check "cuda_driver" }}. No CUDA job can start{{ end }}
            Next step: Follow that check's suggestion in gpunode-exporter doctor --url localhost:19835
          runbook: docs/runbook.md#gpunodedoctorerror
          runbook_url: '{{ with query "gpunode:runbook:info" }}{{ . | first | label "url" }}{{ else }}docs/runbook.md{{ end }}#gpunodedoctorerror'

      # When an RDMA port for GPU traffic goes down, the verdict is unknown for `health.thresholds.rdma_port_down` on
      # every node of that switch. Such a node does not alert, provided that each of its GPUs has a verdict.
      - alert: GpuVerdictUnknown
        expr: >-
          up{job="gpunode"} == 1
          unless on (job, instance) gpunode_node_action
          unless on (job, instance) gpunode_exporter_paused == 1
          unless on (job, instance) (
            gpunode_rdma_port_up == 0 and max_over_time(gpunode_rdma_port_up[30m]) == 1
            and on (job, instance) count by (job, instance) (group by (job, instance, gpu) (gpunode_gpu_action))
            >= max by (job, instance) (gpunode_gpus_expected)
          )
        for: 5m
        labels: {severity: warning, component: gpunode}
        annotations:
          summary: "The exporter on {{ $labels.instance }} cannot tell whether a job can run there"
          description: |-
            Node: {{ $labels.instance }}
            Next step: Run gpunode-exporter health on the node to see why. If jobs fail there, drain it yourself, because it is not drained automatically.
          runbook: docs/runbook.md#gpuverdictunknown
          runbook_url: '{{ with query "gpunode:runbook:info" }}{{ . | first | label "url" }}{{ else }}docs/runbook.md{{ end }}#gpuverdictunknown'

      - alert: GpuHealthRuleFailing
        expr: >-
          gpunode_check_status{check="health_rule"} == 1
        for: 5m
        labels: {severity: warning, component: gpunode}
        annotations:
          summary: "The exporter on {{ $labels.instance }} cannot evaluate the finding {{ $labels.target }}"
          description: |-
            Node: {{ $labels.instance }}
            Next step: Report this as a bug, with the output of gpunode-exporter doctor --json. Until it is fixed, {{ $labels.target }} can be neither detected nor cleared.
          runbook: docs/runbook.md#gpuhealthrulefailing
          runbook_url: '{{ with query "gpunode:runbook:info" }}{{ . | first | label "url" }}{{ else }}docs/runbook.md{{ end }}#gpuhealthrulefailing'

      - alert: GpuExporterBlind
        expr: >-
          gpunode_gpus_usable < gpunode_gpus_expected or on (job, instance) gpunode_collector_up == 0
        for: 5m
        labels: {severity: warning, component: gpunode}
        annotations:
          summary: "The exporter on {{ $labels.instance }} cannot read all of its GPUs"
          description: |-
            Node: {{ $labels.instance }}
            {{- range printf "group by (gpu, reason) (gpunode_gpu_failure_info{job=%q, instance=%q})" $labels.job $labels.instance | query | sortByLabel "gpu" }}
            GPU: {{ .Labels.gpu }}, {{ .Labels.reason }}
            {{- end }}
            Next step: Restore the driver, the library or the exporter's access. For the fix, run on the node: gpunode-exporter doctor --url localhost:19835
          runbook: docs/runbook.md#gpuexporterblind
          runbook_url: '{{ with query "gpunode:runbook:info" }}{{ . | first | label "url" }}{{ else }}docs/runbook.md{{ end }}#gpuexporterblind'

      - alert: GpuExporterDown
        expr: >-
          up{job="gpunode"} == 0
        for: 5m
        labels: {severity: warning, component: gpunode}
        annotations:
          summary: "The exporter on {{ $labels.instance }} does not answer"
          description: |-
            Node: {{ $labels.instance }}
            Next step: See whether the node is up, and start the exporter's service or pod. Until then new faults on it raise no alert.
          runbook: docs/runbook.md#gpuexporterdown
          runbook_url: '{{ with query "gpunode:runbook:info" }}{{ . | first | label "url" }}{{ else }}docs/runbook.md{{ end }}#gpuexporterdown'

      - alert: GpuExporterAbsent
        expr: >-
          absent(up{job="gpunode"})
        for: 10m
        labels: {severity: warning, component: gpunode}
        annotations:
          summary: "Prometheus is not scraping any gpunode-exporter"
          description: |-
            Next step: Fix the scrape config, so that a job named gpunode finds the nodes. Until then no fault raises an alert.
          runbook: docs/runbook.md#gpuexporterabsent
          runbook_url: '{{ with query "gpunode:runbook:info" }}{{ . | first | label "url" }}{{ else }}docs/runbook.md{{ end }}#gpuexporterabsent'

  # The names of each GPU's owners, such as "job 4711 of ann". They are recorded for healthy GPUs too, so that an alert
  # can name a job that the fault has killed.
  - name: gpunode-owner-names
    rules:
      # An unreadable GPU lists no processes. For 2 minutes after its last reading, this records the current time for
      # the GPU and for each process that it had. The series with the latest time are therefore its last processes.
      - record: owner_gpu:gpunode_unread_owner_timestamp_seconds:max
        expr: >-
          time() * (
            (group without (partition, pid) (last_over_time(gpunode_gpu_owner_info{source="process"}[2m]))
              or max_over_time(gpunode_gpu_up[2m]))
            and on (job, instance, gpu) (max_over_time(gpunode_gpu_up[2m]) == 1 unless gpunode_gpu_up == 1)
          )

      # An unreadable GPU keeps its last processes for up to a day. Without honor_labels, Prometheus renames the owner's
      # labels to exported_pod and so on, and `pod` names the exporter's own pod; this rule renames them back.
      - record: owner_gpu:gpunode_last_owner:group
        expr: >-
          group without (partition, pid) (label_replace(label_replace(label_replace(
            gpunode_gpu_owner_info or (
              last_over_time(owner_gpu:gpunode_unread_owner_timestamp_seconds:max{source="process"}[1d])
              == bool on (job, instance, gpu) group_left ()
              max by (job, instance, gpu) (last_over_time(owner_gpu:gpunode_unread_owner_timestamp_seconds:max[1d]))
            ) == 1 and on (job, instance, gpu) (last_over_time(gpunode_gpu_up[5m]) unless gpunode_gpu_up == 1),
            "namespace", "$1", "exported_namespace", "(.+)"),
            "pod", "$1", "exported_pod", "(.+)"),
            "container", "$1", "exported_container", "(.+)"))

      # The last label_replace that matches sets the name. A pod's process has only ids, so the kubelet's name for the
      # pod is preferred. A pod from another source, or a container that is not an id, is the exporter's own and is
      # ignored.
      - record: owner_gpu:gpunode_owner_name:group
        expr: >-
          group by (job, instance, gpu, owner, user) (
            label_replace(label_replace(label_replace(label_replace(label_replace(label_replace(label_join(
              owner_gpu:gpunode_last_owner:group
              unless (owner_gpu:gpunode_last_owner:group{pod_uid!="", slurm_job=""}
                and on (job, instance, gpu) owner_gpu:gpunode_last_owner:group{source="kubelet"}),
              "pod", "/", "source", "namespace", "pod"),
              "owner", "a process", "", ""),
              "owner", "$1", "unit", "(.+)"),
              "owner", "container $1", "container", "([0-9a-f]{12})"),
              "owner", "pod $1", "pod", "kubelet/(.+/.+)"),
              "owner", "job $1", "slurm_job", "(.+)"),
              "user", " of $1", "user", "(.+)"))

      # Series without a gpu label list the owners of the entire node. A job that two sources report appears once.
      - record: owner_gpu:gpunode_owner:group
        expr: >-
          group by (job, instance, gpu, owner) (label_join(
            owner_gpu:gpunode_owner_name:group{user!=""}
            or group without (gpu) (owner_gpu:gpunode_owner_name:group{user!=""})
            or on (job, instance, gpu, owner)
              (owner_gpu:gpunode_owner_name:group or group without (gpu) (owner_gpu:gpunode_owner_name:group)),
            "owner", "", "owner", "user"))

  # Each incident notifies the pager once. The exporter says which fault came first, and the others get the label
  # follows="true". Each rule reads only the rules above it, so every Prometheus that scrapes a node raises the same
  # alerts.
  - name: gpunode-incidents
    rules:
      # Details for the alerts' descriptions. They are recorded first, so that no alert is sent without them.
      - record: gpu:gpunode_serial:group
        expr: >-
          group by (job, instance, gpu, serial) (gpunode_gpu_info{serial!=""})

      - record: finding:gpunode_device:group
        expr: >-
          group by (job, instance, finding, device) (
            gpunode_finding_device_info or (last_over_time(gpunode_finding_device_info[1d]) and on (job, instance) up == 0)
          )

      # This excludes the Xids whose default action is none.
      - record: gpu:gpunode_harmful_xid_timestamp_seconds:max
        expr: >-
          max by (job, instance, gpu, xid) (
            gpunode_xid_last_timestamp_seconds{xid!~"8|11|13|25|31|32|37|38|39|40|41|43|44|45|60|66|67|68|69|121|137|141"}
            or last_over_time(gpunode_xid_last_timestamp_seconds{xid!~"8|11|13|25|31|32|37|38|39|40|41|43|44|45|60|66|67|68|69|121|137|141"}[1d])
            and on (job, instance) up == 0
          )

      # This copies the first faults, the RDMA findings, and the findings that drain a node (except slowdowns). The
      # value becomes -1 when a successful scrape no longer has the finding. One rule copies them all, so they come from
      # the same scrape.
      - record: finding:gpunode_start_seconds:scraped
        expr: >-
          label_replace(
            gpunode_first_fault_start_timestamp_seconds
            or last_over_time(gpunode_first_fault_start_timestamp_seconds[1d]) * 0 - 1 and on (job, instance) up == 1,
            "first_fault", "true", "", ""
          )
          or gpunode_finding_start_timestamp_seconds{action!="watch", finding!~"thermal_slowdown|power_brake"}
          or gpunode_finding_start_timestamp_seconds{action="watch", finding=~"rdma_.*"}
          or (
            last_over_time(gpunode_finding_start_timestamp_seconds{action!="watch", finding!~"thermal_slowdown|power_brake"}[1d])
            or last_over_time(gpunode_finding_start_timestamp_seconds{action="watch", finding=~"rdma_.*"}[1d])
          ) * 0 - 1 and on (job, instance) up == 1

      # A failed scrape clears nothing. For up to a day, a target keeps the findings of its last successful scrape.
      - record: finding:gpunode_start_seconds:open
        expr: >-
          finding:gpunode_start_seconds:scraped >= 0
          or last_over_time(finding:gpunode_start_seconds:scraped[1d]) >= 0 and on (job, instance) up

      # One failed switch tray can break NVLink on every node of a rack. These rules separate such findings from the
      # nodes' own incidents. A node belongs to the NVLink domain that it last reported, even if it can no longer be
      # scraped.
      - record: instance:gpunode_nvlink_domain_timestamp_seconds:max
        expr: >-
          max by (job, instance, nvlink_domain) (timestamp(gpunode_gpu_info{nvlink_domain!=""}))

      # The exporter marks the findings that a switch tray can cause. link_down and fabric_* count without that mark.
      - record: finding:gpunode_nvlink_fault_start_seconds:open
        expr: >-
          (finding:gpunode_start_seconds:open{first_fault="", action!="watch"} or gpunode_finding_start_timestamp_seconds{action="watch"})
          * on (job, instance) group_left (nvlink_domain) group by (job, instance, nvlink_domain) (topk by (job, instance) (1,
            instance:gpunode_nvlink_domain_timestamp_seconds:max
            or last_over_time(instance:gpunode_nvlink_domain_timestamp_seconds:max[1d]) and on (job, instance) up == 0
          ))
          and on (job, instance, gpu, finding) (
            last_over_time(gpunode_finding_may_be_of_nvlink_domain[1d]) == 1
            or finding:gpunode_start_seconds:open{finding=~"link_down|fabric_.*"}
          )

      # As in the group gpunode-fabric below, an outage needs 3 nodes whose findings began together.
      - record: finding_period:gpunode_nvlink_faults:count
        expr: >-
          count_values without () ("period", floor(finding:gpunode_nvlink_fault_start_seconds:open / 300))
          or count_values without () ("period", floor(finding:gpunode_nvlink_fault_start_seconds:open / 300) + 1)

      - record: finding:gpunode_nvlink_fault_start_seconds:together
        expr: >-
          finding:gpunode_nvlink_fault_start_seconds:open and ignoring (period) (
            finding_period:gpunode_nvlink_faults:count{action!="watch"} and on (job, nvlink_domain, period)
            count by (job, nvlink_domain, period) (group by (job, nvlink_domain, period, instance) (finding_period:gpunode_nvlink_faults:count{action!="watch"})) >= 3
            or finding_period:gpunode_nvlink_faults:count{action="watch"} and on (job, nvlink_domain, period)
            count by (job, nvlink_domain, period) (group by (job, nvlink_domain, period, instance) (finding_period:gpunode_nvlink_faults:count)) >= 3
          )

      - record: nvlink_domain:gpunode_outage_nodes:count
        expr: >-
          count by (job, nvlink_domain) (
            group by (job, nvlink_domain, instance) (finding:gpunode_nvlink_fault_start_seconds:together{action!="watch"})
          )

      # The last nodes to recover get 5 minutes before they alert separately.
      - record: finding:gpunode_nvlink_fault_start_seconds:shared
        expr: >-
          finding:gpunode_nvlink_fault_start_seconds:open == last_over_time(finding:gpunode_nvlink_fault_start_seconds:together[5m])

      # These findings do not alert for their node: shared findings; new findings, for the 2 minutes in which other
      # nodes may report theirs; and shared findings that have cleared but are still the first fault of an open
      # incident. A domain of fewer than 3 nodes cannot have an outage, so its findings do not wait.
      - record: finding:gpunode_left_to_nvlink_domain:group
        expr: >-
          group by (job, instance, gpu, finding) (
            finding:gpunode_nvlink_fault_start_seconds:shared
            or finding:gpunode_nvlink_fault_start_seconds:open
              and on (job, nvlink_domain) count by (job, nvlink_domain) (instance:gpunode_nvlink_domain_timestamp_seconds:max) >= 3
              unless on (job, instance, gpu, finding) finding:gpunode_start_seconds:open offset 2m
            or last_over_time(finding:gpunode_nvlink_fault_start_seconds:together[1d])
              unless on (job, instance, gpu, finding) finding:gpunode_start_seconds:open{first_fault=""}
          )

      - record: finding:gpunode_first_fault_start_seconds:open
        expr: >-
          max without (first_fault) (finding:gpunode_start_seconds:open{first_fault="true"})
          unless on (job, instance, gpu, finding) finding:gpunode_left_to_nvlink_domain:group

      # A fault is a finding that raises a critical alert for its own node.
      - record: finding:gpunode_fault_start_seconds:open
        expr: >-
          finding:gpunode_start_seconds:open{first_fault="", action!="watch",
          finding!~"rdma_port_.*|rdma_other_port_down|rdma_errors_rising"}
          unless on (job, instance, gpu, finding) finding:gpunode_left_to_nvlink_domain:group

      # The exporter names no first fault while an effect waits 2 minutes for its cause. Effects wait 3 minutes here, so
      # that the exporter decides first.
      - record: finding:gpunode_fault_start_seconds:due
        expr: >-
          finding:gpunode_fault_start_seconds:open
          unless on (job, instance, gpu, finding) (
            last_over_time(gpunode_finding_is_effect[5m]) == 1
            unless on (job, instance, gpu, finding) finding:gpunode_fault_start_seconds:open offset 3m
            unless on (job, instance) finding:gpunode_first_fault_start_seconds:open
          )

      # The faults of a node that names no first fault. This happens if its exporter is older than these rules or has
      # stopped, or if its first fault belongs to an outage of the NVLink domain.
      - record: finding:gpunode_fault_start_seconds:new
        expr: >-
          finding:gpunode_fault_start_seconds:due unless on (job, instance) finding:gpunode_first_fault_start_seconds:open

      # A node with no first fault still notifies the pager, for its likeliest cause or else its oldest fault.
      - record: finding:gpunode_fault_start_seconds:paged
        expr: >-
          finding:gpunode_first_fault_start_seconds:open
          or finding:gpunode_fault_start_seconds:new and on (job, instance, gpu, finding) bottomk by (job, instance) (1,
            (last_over_time(gpunode_finding_rank[5m]) and on (job, instance, gpu, finding) finding:gpunode_fault_start_seconds:new)
            or on (job, instance, gpu, finding) finding:gpunode_fault_start_seconds:new
          )

      - record: finding:gpunode_fault_start_seconds:alerted
        expr: >-
          finding:gpunode_fault_start_seconds:paged or label_replace(
            finding:gpunode_fault_start_seconds:due unless finding:gpunode_fault_start_seconds:paged,
            "follows", "true", "", ""
          )

      # Prometheus expands every alert's description at every evaluation. When over 500 tickets have the same finding,
      # as when the cooling fails, their descriptions skip most lookups. Alerts for the pager never skip them.
      - record: finding:gpunode_widespread_tickets:count
        expr: >-
          count by (job, finding, action, follows) (
            finding:gpunode_fault_start_seconds:alerted{follows="true"}
            or (gpunode_finding_start_timestamp_seconds unless finding:gpunode_fault_start_seconds:open)
          ) > 500

  # A switch or the subnet manager can cause these findings on many nodes at once, so they are kept apart from each
  # node's incidents. A large fleet always has a few dead cables, so only findings that began together count as an
  # outage.
  - name: gpunode-fabric
    rules:
      - record: finding:gpunode_rdma_fault_start_seconds:open
        expr: >-
          finding:gpunode_start_seconds:open{finding=~"rdma_port_.*|rdma_other_port_down|rdma_errors_rising"}

      # Each finding is counted in the 5-minute period in which it began, and in the next. Two findings that began
      # within 5 minutes therefore share a period, and two that began 10 minutes apart do not.
      - record: finding_period:gpunode_rdma_faults:count
        expr: >-
          count_values by (job, instance, finding, action) ("period", floor(finding:gpunode_rdma_fault_start_seconds:open / 300))
          or count_values by (job, instance, finding, action) ("period", floor(finding:gpunode_rdma_fault_start_seconds:open / 300) + 1)

      # An outage needs 3 nodes. A finding that drains is counted only with others that drain, so that a fleet warning
      # cannot hide it.
      - record: finding:gpunode_rdma_fault_start_seconds:shared
        expr: >-
          finding:gpunode_rdma_fault_start_seconds:open and on (job, instance, finding, action) (
            finding_period:gpunode_rdma_faults:count{action!="watch"} and on (job, period)
            count by (job, period) (group by (job, period, instance) (finding_period:gpunode_rdma_faults:count{action!="watch"})) >= 3
            or finding_period:gpunode_rdma_faults:count{action="watch"} and on (job, period)
            count by (job, period) (group by (job, period, instance) (finding_period:gpunode_rdma_faults:count)) >= 3
          )

      - record: job:gpunode_rdma_outage_nodes:count
        expr: >-
          count by (job) (group by (job, instance) (finding:gpunode_rdma_fault_start_seconds:shared{action!="watch"}))

  # These rules compare each busy GPU with the median of its node's busy GPUs of that model, if there are 4 or more.
  - name: gpunode-stragglers
    rules:
      # The clocks of busy AMD dies. If the driver reports no utilisation by die, all dies of a busy, unpartitioned card
      # count.
      - record: die:gpunode_busy_clock_hertz:avg10m
        expr: >-
          avg_over_time(gpunode_gpu_die_clock_hertz[10m]) and gpunode_gpu_die_clock_hertz
          and avg_over_time(gpunode_gpu_die_utilization_ratio[10m]) > 0.9
          or avg_over_time(gpunode_gpu_die_clock_hertz[10m]) and gpunode_gpu_die_clock_hertz
          and on (job, instance, gpu) avg_over_time(gpunode_gpu_utilization_ratio{engine="compute"}[10m]) > 0.9
          unless on (job, instance, gpu) (gpunode_gpu_die_utilization_ratio or gpunode_gpu_partition_info)

      # The clock of a card's slowest busy die, divided by the median of its dies. On an unpartitioned card the median
      # includes every die, since the others may be waiting for the slow one. On a partitioned card it includes only
      # busy dies.
      - record: gpu:gpunode_busy_die_clock_to_median:ratio
        expr: >-
          min without (die) (die:gpunode_busy_clock_hertz:avg10m)
          / (quantile without (die) (0.5, avg_over_time(gpunode_gpu_die_clock_hertz[10m]) unless on (job, instance, gpu) gpunode_gpu_partition_info)
            or quantile without (die) (0.5, die:gpunode_busy_clock_hertz:avg10m))
          * on (job, instance, gpu) group_left (model) group by (job, instance, gpu, model) (
            topk by (job, instance, gpu) (1, gpunode_gpu_info{model!=""}) or on (job, instance, gpu) die:gpunode_busy_clock_hertz:avg10m
          )

      # A card with dies has the clock of its slowest busy die. Partitioned cards are excluded, since each partition
      # runs its own job, and so are cards that no longer report both clock and power. GPUs of unknown model are
      # compared with each other.
      - record: gpu:gpunode_busy_clock_hertz:avg10m
        expr: >-
          (min without (die) (die:gpunode_busy_clock_hertz:avg10m)
            or avg without (clock) (avg_over_time(gpunode_gpu_clock_hertz{clock="graphics"}[10m]) and gpunode_gpu_clock_hertz))
          * on (job, instance, gpu) group_left (model) group by (job, instance, gpu, model) (
            topk by (job, instance, gpu) (1, gpunode_gpu_info{model!=""}) or on (job, instance, gpu) gpunode_gpu_power_watts
          )
          and on (job, instance, gpu) avg_over_time(gpunode_gpu_utilization_ratio{engine="compute"}[10m]) > 0.9
          and on (job, instance, gpu) gpunode_gpu_power_watts
          unless on (job, instance, gpu) gpunode_gpu_partition_info

      - record: gpu:gpunode_busy_power_watts:avg10m
        expr: >-
          avg_over_time(gpunode_gpu_power_watts[10m])
          * on (job, instance, gpu) group_left (model) group by (job, instance, gpu, model) (gpu:gpunode_busy_clock_hertz:avg10m)

      - record: gpu:gpunode_busy_clock_to_median:ratio
        expr: >-
          gpu:gpunode_busy_clock_hertz:avg10m
          / on (job, instance, model) group_left () quantile by (job, instance, model) (0.5, gpu:gpunode_busy_clock_hertz:avg10m)
          and on (job, instance, model)
          count by (job, instance, model) (group by (job, instance, model, gpu) (gpu:gpunode_busy_clock_hertz:avg10m)) >= 4

      - record: gpu:gpunode_busy_power_to_median:ratio
        expr: >-
          gpu:gpunode_busy_power_watts:avg10m
          / on (job, instance, model) group_left () quantile by (job, instance, model) (0.5, gpu:gpunode_busy_power_watts:avg10m)
          and gpu:gpunode_busy_clock_to_median:ratio

  # A GPU that waits in a collective operation runs a kernel that only polls. It is fully busy, but draws little power
  # and moves no data.
  - name: gpunode-stalled-jobs
    rules:
      # The 2 minutes keep a failed scrape from restarting the alert's wait.
      - record: job_gpu:gpunode_share:max2m
        expr: >-
          max by (job, instance, gpu, slurm_job, namespace, pod) (max_over_time(gpunode_job_gpu_share_ratio[2m]))

      # Power is compared with the current limit, so that a card with a low power cap does not look stalled.
      - record: gpu:gpunode_busy_without_work:group
        expr: >-
          group by (job, instance, gpu) (
            min_over_time(gpunode_gpu_utilization_ratio{engine="compute"}[5m]) > 0.95
            and on (job, instance, gpu) max_over_time(gpunode_gpu_power_watts[5m]) < 0.4 * min_over_time(gpunode_gpu_power_limit_watts[5m])
            unless on (job, instance, gpu) avg_over_time(gpunode_gpu_utilization_ratio{engine="memory"}[5m]) >= 0.05
            unless on (job, instance, gpu) avg_over_time(gpunode_gpu_throttle_active{reason=~"power_.*|.*thermal|.*slowdown"}[5m]) > 0.5
            unless on (job, instance, gpu) avg_over_time(gpunode_gpu_pcie_receive_bytes_per_second[5m]) > 1e8
            unless on (job, instance, gpu) avg_over_time(gpunode_gpu_pcie_transmit_bytes_per_second[5m]) > 1e8
          )

      # The traffic of each GPU's busiest link. Links that are down are ignored, since a card without a bridge has only
      # those.
      - record: gpu:gpunode_busiest_link_bytes:rate5m
        expr: >-
          max by (job, instance, gpu) (
            rate(gpunode_link_transmit_bytes_total[5m]) + rate(gpunode_link_receive_bytes_total[5m]) unless gpunode_link_up == 0
          )

      # The traffic of the busiest RDMA port next to each GPU. The series without a gpu label covers the node's other
      # ports. A port that is up but has no counters may be busy, so it counts as infinitely busy.
      - record: gpu:gpunode_busiest_rdma_port_bytes:rate5m
        expr: >-
          max by (job, instance, gpu) (
            (rate(gpunode_rdma_port_transmit_bytes_total[5m]) + rate(gpunode_rdma_port_receive_bytes_total[5m])
              or (gpunode_rdma_port_up == 1) * Inf)
            * on (job, instance, device, port) group_left (gpu) topk by (job, instance, device, port) (1,
              last_over_time(gpunode_rdma_port_info[2m])
              or on (job, instance, device, port) (count_over_time(gpunode_rdma_port_transmit_bytes_total[5m]) > bool 0 or gpunode_rdma_port_up))
          )

      # The GPUs that exchange no data. A GPU with RDMA ports beside it ignores those of other GPUs, which other jobs may use.
      - record: gpu:gpunode_busy_without_traffic:group
        expr: >-
          gpu:gpunode_busy_without_work:group
          unless gpu:gpunode_busiest_link_bytes:rate5m > 1e5
          unless gpu:gpunode_busiest_rdma_port_bytes:rate5m > 1e5
          unless on (job, instance) gpu:gpunode_busiest_rdma_port_bytes:rate5m{gpu=""} > 1e5
          unless (gpu:gpunode_busy_without_work:group
            and on (job, instance) gpu:gpunode_busiest_rdma_port_bytes:rate5m > 1e5
            unless gpu:gpunode_busiest_rdma_port_bytes:rate5m)

      # A lack of traffic counts only where traffic is expected and measured: on links if the job has another GPU on the
      # node, or on RDMA ports if it has another node. Shared cards are excluded, since their load may be another job's.
      - record: job_gpu:gpunode_stalled:group
        expr: >-
          group by (job, instance, gpu, slurm_job, namespace, pod) (
            job_gpu:gpunode_share:max2m > 0.999
            and on (job, instance, gpu) gpu:gpunode_busy_without_traffic:group
            and (
              job_gpu:gpunode_share:max2m
              and on (job, instance, gpu) gpu:gpunode_busiest_link_bytes:rate5m
              and ignoring (gpu) count without (gpu) (job_gpu:gpunode_share:max2m) > 1
              or job_gpu:gpunode_share:max2m
              and on (job, instance) gpu:gpunode_busiest_rdma_port_bytes:rate5m
              and ignoring (instance, gpu) count without (instance) (group without (gpu) (job_gpu:gpunode_share:max2m)) > 1
            )
          )

  # Each finding's next step at its usual action, and a general one for each action.
  # The rest of this file is written by scripts/generate.py.
  - name: gpunode-next-steps
    rules:
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "gpu_missing", "action": "reboot", "step": "Drain the node and reboot it. If this comes back, reseat or replace the GPU. If it was removed on purpose, run: gpunode-exporter ack --removed ADDRESS"}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "gpu_start_failed", "action": "reboot", "step": "Drain the node and reboot it. If this comes back, reseat or replace the GPU."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "gpu_unresponsive", "action": "drain", "step": "Drain the node, then run gpunode-exporter reset ADDRESS, or reboot. Replace the GPU if this comes back."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "gpu_slow", "action": "watch", "step": "Look for corrected errors and Xids. A failing GPU is often slow only under load."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "xid_serious", "action": "reset", "step": "Drain the node, then run gpunode-exporter reset ADDRESS, or reboot. Replace the GPU if this comes back."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "xid_notable", "action": "watch", "step": "Look the code up in NVIDIA's Xid catalogue, and see whether it repeats on this GPU."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "fell_off_bus", "action": "reboot", "step": "Drain the node and reboot it. If this comes back, reseat or replace the GPU."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "reset_failed", "action": "reboot", "step": "Drain the node and reboot it. If this comes back, reseat or replace the GPU."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "fatal_error_logged", "action": "drain", "step": "Drain the node, then run gpunode-exporter reset ADDRESS, or reboot. Replace the GPU if this comes back."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "over_temperature", "action": "drain", "step": "The driver shuts the node down at this temperature. Fix the fans, the airflow or the coolant, and then run gpunode-exporter ack ADDRESS."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "bad_page_limit", "action": "replace", "step": "Drain the node and have the GPU replaced. Send the vendor the output of amd-smi ras --cper. If the finding shows no serial number, run gpunode-exporter ack ADDRESS once the new card is installed."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "driver_recovered", "action": "watch", "step": "An application can cause this. Suspect the GPU if it happens under different jobs."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "recovery_action", "action": "drain", "step": "Carry out the recovery that the driver requests. nvidia-smi -q shows it under GPU Recovery Action."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "fabric_unhealthy", "action": "drain", "step": "Read the log of nvidia-fabricmanager. Restart it with the node drained, or reboot."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "fabric_not_joined", "action": "watch", "step": "Start nvidia-fabricmanager. On a host that leaves the fabric to its guests (FABRIC_MODE=1), set this finding's action to none."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "ecc_uncorrectable", "action": "reset", "step": "Drain the node, then run gpunode-exporter reset ADDRESS, or reboot. Replace the GPU if this comes back."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "ecc_deferred", "action": "watch", "step": "Watch whether the errors continue. The driver retires the memory page before a job can use it."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "ecc_corrected_rising", "action": "watch", "step": "Watch whether the errors continue, and whether memory rows or pages are being retired."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "ecc_corrected_storm", "action": "drain", "step": "Drain the node and run the vendor's memory test, because the errors show only under load. If it passes, run gpunode-exporter ack ADDRESS."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "repair_pending", "action": "reset", "step": "Let the running job finish. Then run gpunode-exporter reset ADDRESS."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "repair_failed", "action": "replace", "step": "Drain the node and have the GPU replaced. Keep the output of gpunode-exporter doctor --json for the vendor."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "ecc_disabled", "action": "watch", "step": "To turn ECC on, run nvidia-smi -e 1 and then gpunode-exporter reset ADDRESS. If it is off on purpose, set this finding's action to none."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "inforom_corrupt", "action": "watch", "step": "Jobs can still run, but errors may go unrecorded. Ask the vendor to flash the InfoROM."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "memory_leaked", "action": "watch", "step": "Find what has the GPU open with fuser -v /dev/nvidia*, and stop it. If there is nothing, run gpunode-exporter reset ADDRESS."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "link_down", "action": "drain", "step": "Drain the node and run gpunode-exporter reset --all. If this comes back, have the modules reseated or the baseboard checked."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "xgmi_uncorrectable", "action": "drain", "step": "Drain the node, then reboot it or reload amdgpu, because a GPU reset does not clear the error count. Alternatively, test the GPU and run gpunode-exporter ack ADDRESS. Replace the GPU if this comes back."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "xgmi_corrected_rising", "action": "watch", "step": "Watch whether the errors continue. A link's errors often rise for days before it fails."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "link_errors_rising", "action": "watch", "step": "Watch whether the errors continue. A link's errors often rise for days before it fails."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "link_recovering", "action": "watch", "step": "Watch whether the errors continue. A link's errors often rise for days before it fails."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "link_bit_errors", "action": "watch", "step": "Watch whether the errors continue. A link's errors often rise for days before it fails."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "c2c_errors_rising", "action": "watch", "step": "Watch whether the errors continue. A link's errors often rise for days before it fails."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "pcie_narrow", "action": "drain", "step": "Let the running job finish, and reboot. If the link still has too few lanes, have the GPU reseated."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "pcie_replays_rising", "action": "watch", "step": "Watch whether the replays continue. PCIe errors often come before a GPU falls off the bus."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "pcie_fatal_error", "action": "reboot", "step": "Drain the node and reboot it. If this comes back, have the device, its riser or the board checked."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "thermal_slowdown", "action": "drain", "step": "Check the fans, the airflow or coolant, and the heat sink. Then run a load on the GPU for as long as health.window, or run gpunode-exporter ack ADDRESS. A reboot does not clear this finding."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "power_brake", "action": "drain", "step": "Check the BMC's log for faults in the power supplies and their feeds. Then run a load on the GPU for as long as health.window, or run gpunode-exporter ack ADDRESS. A reboot does not clear this finding."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "repeat_offender", "action": "drain", "step": "Read gpunode-exporter history ADDRESS. Have the GPU reseated, or request an RMA with the file from gpunode-exporter evidence. To put it back in service, run: gpunode-exporter ack ADDRESS --finding repeat_offender --note TEXT"}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "gpus_too_few", "action": "drain", "step": "Compare lspci with the node's inventory, and reboot. If the node is meant to have fewer GPUs, correct health.expected_gpus."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "cuda_unusable", "action": "drain", "step": "Drain the node and reboot it. If jobs can use CUDA, check whether the exporter's library path contains a different libcuda."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "fatal_error_on_node", "action": "drain", "step": "Drain the node. Then run gpunode-exporter reset --all, or reboot. Suspect the GPU whose count of uncorrectable errors rose."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "nvswitch_missing", "action": "reboot", "step": "Drain the node and reboot it. If this comes back, have the GPU baseboard checked. If it was removed on purpose, run: gpunode-exporter ack --removed ADDRESS"}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "sxid_serious", "action": "reboot", "step": "Drain the node and reboot it. If this comes back, have the GPU baseboard checked."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "sxid_notable", "action": "watch", "step": "Look the code up in NVIDIA's Fabric Manager guide, and see whether it repeats."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "pcie_path_narrow", "action": "drain", "step": "Let the running job finish, and reboot. If the link does not recover, have that link's card, riser or cable reseated."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "pcie_path_slow", "action": "watch", "step": "Let the running job finish, and reboot. If the link does not recover, have that link's card, riser or cable reseated."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "pcie_errors_rising", "action": "watch", "step": "Watch whether the errors continue. PCIe errors often come before a device falls off the bus, and reseating the device often fixes them."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "rdma_card_missing", "action": "reboot", "step": "Drain the node and reboot it. If the card is still missing, reseat or replace it. If it was removed on purpose, run: gpunode-exporter ack --removed ADDRESS"}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "rdma_firmware_stopped", "action": "reboot", "step": "Drain the node and reboot it. If this comes back, update the card's firmware or replace it."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "rdma_port_down", "action": "drain", "step": "Check whether other nodes have this too, which suggests that a switch or the subnet manager is down. If not, reseat or replace the cable. If it was removed on purpose, run: gpunode-exporter ack --removed ADDRESS"}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "rdma_port_slow", "action": "drain", "step": "Clean and reseat the cable at both ends, or replace it. If the lower speed is intended, run: gpunode-exporter ack --finding rdma_port_slow"}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "rdma_port_flapping", "action": "drain", "step": "Clean and reseat the cable at both ends, or replace it. Then run gpunode-exporter ack --finding rdma_port_flapping"}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "rdma_errors_rising", "action": "watch", "step": "Watch whether the errors continue. If they do, clean and reseat the cable at both ends, or replace it."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"finding": "rdma_other_port_down", "action": "watch", "step": "If the port should be up, check its cable, its interface and the subnet manager. If it was removed on purpose, run: gpunode-exporter ack --removed ADDRESS"}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"action": "watch", "step": "Jobs can still run."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"action": "drain", "step": "Drain the node."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"action": "reset", "step": "Drain the node, then run gpunode-exporter reset ADDRESS."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"action": "reboot", "step": "Drain the node and reboot it."}
      - record: finding:gpunode_next_step:info
        expr: vector(1)
        labels: {"action": "replace", "step": "Drain the node and have the part replaced."}
