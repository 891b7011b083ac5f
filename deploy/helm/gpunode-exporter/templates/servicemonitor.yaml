{{- $monitor := .Values.serviceMonitor }}
{{- if $monitor.enabled }}
{{- /* With honorLabels, `pod` and `namespace` name a GPU's owner, and not the exporter's own pod. */}}
{{- $endpoint := dict "port" "metrics" "honorLabels" true }}
{{- include "gpunode.override" (dict "own" $endpoint "user" $monitor.endpoint) }}
{{- include "gpunode.override" (dict "own" $endpoint "user" (pick $monitor "honorLabels" "interval" "scrapeTimeout")) }}

{{- $own := list (dict "targetLabel" "job" "replacement" "gpunode") }}
{{- $own = append $own (dict "targetLabel" "instance" "sourceLabels" (list "__meta_kubernetes_pod_node_name")) }}
{{- /* Without honorLabels, the target keeps these labels, because Prometheus creates exported_pod only when they clash. */}}
{{- if $endpoint.honorLabels }}
{{- $own = append $own (dict "action" "labeldrop" "regex" "pod|namespace|container") }}
{{- end }}
{{- $user := concat ($endpoint.relabelings | default list) ($monitor.relabelings | default list) }}
{{- range $user }}{{ $own = without $own . }}{{ end }}
{{- $_ := set $endpoint "relabelings" (concat $own $user) }}
{{- with $monitor.metricRelabelings }}
{{- $_ := set $endpoint "metricRelabelings" (concat ($endpoint.metricRelabelings | default list) .) }}
{{- end }}
{{- $labels := include "gpunode.strings" (list $monitor.labels $monitor.additionalLabels) | fromYaml }}
apiVersion: {{ $monitor.apiVersion | default "monitoring.coreos.com/v1" }}
kind: ServiceMonitor
metadata: {{- include "gpunode.metadata" (dict "root" . "labels" $labels) | nindent 2 }}
spec:
  selector:
    matchLabels: {{ include "gpunode.selector" . }}
  endpoints: {{- list $endpoint | toYaml | nindent 4 }}
{{- end }}
