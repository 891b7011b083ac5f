{{- define "gpunode.name" -}}
{{- contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) | trunc 50 | trimSuffix "-" -}}
{{- end }}

{{- define "gpunode.labels" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "gpunode.config" -}}
{{- $other := eq .Values.vendor "amd" | ternary "nvidia" "amd" -}}
{{- $health := dict "state_dir" "/var/lib/gpunode-exporter" "read_kernel_log" .Values.kernelLog -}}
{{- $socket := .Values.owners.kubelet | ternary "/var/lib/kubelet/pod-resources/kubelet.sock" nil -}}
{{- $owners := dict "processes" .Values.owners.processes "kubelet_socket" $socket -}}
{{- $defaults := dict "owners" $owners $other (dict "enabled" false) "health" $health "log" (dict "format" "json") -}}
{{- mergeOverwrite $defaults (deepCopy .Values.config) | toYaml -}}
{{- end }}
