{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "gpunode.metadata" (dict "root" . "labels" .Values.prometheusRule.labels) | nindent 2 }}
{{- /* The runbook's URL is written into each alert and not into a recording rule, so that each release can have its own. */}}
{{- $runbook := .Values.prometheusRule.runbookUrl | default "docs/runbook.md" }}
{{- $alerts := (.Files.Get "files/alerts.yml" | fromYaml).groups }}
{{- range $alerts }}{{ range .rules }}{{ with .annotations }}
{{- $_ := set . "runbook_url" (printf "%s#%s" $runbook (splitList "#" .runbook | last)) }}
{{- end }}{{ end }}{{ end }}
spec:
  groups: {{- concat $alerts (.Files.Get "files/recording.yml" | fromYaml).groups | toYaml | nindent 4 }}
{{- end }}
{{- if .Values.dashboards.enabled }}
---
apiVersion: v1
kind: ConfigMap
{{- $name := printf "%s-dashboards" (include "gpunode.name" .) }}
metadata: {{- include "gpunode.metadata" (dict "root" . "name" $name "labels" .Values.dashboards.labels) | nindent 2 }}
data:
  {{- /* Without their indentation, the dashboards fit in the 256 KiB annotation that kubectl apply writes. */}}
  {{- range $path, $content := .Files.Glob "files/dashboards/*.json" }}
  gpunode-{{ base $path }}: {{ toString $content | fromJson | toRawJson | toJson }}
  {{- end }}
{{- end }}
