apiVersion: v1
kind: Service
metadata:
  name: {{ include "gpunode.name" . }}
  labels: {{- include "gpunode.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "gpunode.labels" . | nindent 4 }}
  ports:
    - {name: metrics, port: 19835, targetPort: metrics}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "gpunode.name" . }}
  labels: {{ toJson .Values.serviceMonitor.labels }}
spec:
  selector:
    matchLabels: {{- include "gpunode.labels" . | nindent 6 }}
  endpoints:
    - port: metrics
      # So that an owner's pod and namespace are not renamed in favour of the exporter's.
      honorLabels: true
      relabelings:
        - {targetLabel: job, replacement: gpunode}
        - {targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_node_name]}
        - {action: labeldrop, regex: pod|namespace|container}
      {{- toYaml .Values.serviceMonitor.endpoint | nindent 6 }}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "gpunode.name" . }}
  labels: {{ toJson .Values.prometheusRule.labels }}
spec:
  groups: {{- concat (.Files.Get "files/alerts.yml" | fromYaml).groups (.Files.Get "files/recording.yml" | fromYaml).groups | toYaml | nindent 4 }}
{{- end }}
{{- if .Values.dashboards.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "gpunode.name" . }}-dashboards
  labels: {{ toJson .Values.dashboards.labels }}
data:
  {{- range $path, $content := .Files.Glob "files/dashboards/*.json" }}
  gpunode-{{ base $path }}: {{ toString $content | toJson }}
  {{- end }}
{{- end }}
