{{/*
Names, labels and merging. A helper that returns data returns it as JSON.
`helm upgrade --reuse-values` keeps the old release's defaults, so every template must work if a newer value is absent.
*/}}

{{- define "gpunode.name" -}}
{{- $name := .Values.nameOverride | default .Chart.Name -}}
{{- $usual := contains $name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name $name) | trunc 50 -}}
{{- .Values.fullnameOverride | default $usual | trunc 63 | trimSuffix "-" -}}
{{- end }}

{{- define "gpunode.namespace" -}}
{{- .Values.namespaceOverride | default .Release.Namespace -}}
{{- end }}

{{- define "gpunode.selector" -}}
{{- $name := .Values.nameOverride | default .Chart.Name | trunc 63 | trimSuffix "-" -}}
{{- dict "app.kubernetes.io/name" $name "app.kubernetes.io/instance" .Release.Name | toJson -}}
{{- end }}

{{/* Returns an object's metadata. Takes `root`, and optionally `name`, `labels`, `annotations` and `clusterWide`. */}}
{{- define "gpunode.metadata" -}}
{{- $labels := include "gpunode.selector" .root | fromJson -}}
{{- $_ := set $labels "app.kubernetes.io/managed-by" .root.Release.Service -}}
{{- $_ = set $labels "app.kubernetes.io/version" .root.Chart.AppVersion -}}
name: {{ .name | default (include "gpunode.name" .root) | quote }}
{{- if not .clusterWide }}
namespace: {{ include "gpunode.namespace" .root | quote }}
{{- end }}
labels: {{- include "gpunode.strings" (list $labels .labels) | nindent 2 }}
{{- with .annotations }}
annotations: {{- include "gpunode.strings" (list .) | nindent 2 }}
{{- end }}
{{- end }}

{{/* The next three helpers each return "true", or nothing. */}}
{{- define "gpunode.asksKubelet" -}}
{{- if or .Values.owners.kubelet (.Values.nodeConditions).enabled }}true{{ end -}}
{{- end }}

{{- define "gpunode.mountsToken" -}}
{{- if or (.Values.serviceAccount).automount (.Values.nodeConditions).enabled }}true{{ end -}}
{{- end }}

{{- define "gpunode.createsServiceAccount" -}}
{{- $account := .Values.serviceAccount | default dict -}}
{{- if or $account.create (and (.Values.nodeConditions).enabled (not $account.name)) }}true{{ end -}}
{{- end }}

{{/* Returns the name of the pod's service account, or nothing for the namespace's default account. */}}
{{- define "gpunode.serviceAccount" -}}
{{- if (.Values.serviceAccount).name -}}
  {{- .Values.serviceAccount.name -}}
{{- else if include "gpunode.createsServiceAccount" . -}}
  {{- include "gpunode.name" . -}}
{{- end -}}
{{- end }}

{{- define "gpunode.port" -}}
{{- (.Values.service).port | default 19835 | int -}}
{{- end }}

{{- define "gpunode.config" -}}
{{- $other := eq .Values.vendor "amd" | ternary "nvidia" "amd" -}}
{{- $health := dict "state_dir" "/var/lib/gpunode-exporter" "read_kernel_log" .Values.kernelLog -}}
{{- if .Values.kernelLog }}{{ $_ := set $health "drop_capabilities" true }}{{ end -}}
{{- $socket := include "gpunode.asksKubelet" . | empty | ternary nil "/var/lib/kubelet/pod-resources/kubelet.sock" -}}
{{- $owners := dict "processes" .Values.owners.processes "kubelet_socket" $socket -}}
{{- $defaults := dict "owners" $owners $other (dict "enabled" false) "health" $health "log" (dict "format" "json") -}}
{{- if (.Values.nodeConditions).enabled }}{{ $_ := set $defaults "kubernetes" (dict "node_conditions" true) }}{{ end -}}
{{- mergeOverwrite $defaults (deepCopy (.Values.config | default dict)) | toYaml -}}
{{- end }}

{{/* Merges a list of maps into YAML, with later maps winning. Values become strings, since --set makes numbers and booleans. */}}
{{- define "gpunode.strings" -}}
{{- $merged := dict -}}
{{- range $map := . -}}
  {{- range $key, $value := $map -}}
    {{- if kindIs "invalid" $value -}}
      {{- $_ := unset $merged $key -}}
    {{- else -}}
      {{- $_ := set $merged $key (kindIs "string" $value | ternary $value (toJson $value)) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- toYaml $merged -}}
{{- end }}

{{/* Merges the map `user` into the map `own`, in place and at every depth. A null in `user` removes the key. */}}
{{- define "gpunode.override" -}}
{{- $own := .own -}}
{{- range $key, $value := .user -}}
  {{- if kindIs "invalid" $value -}}
    {{- $_ := unset $own $key -}}
  {{- else if and (kindIs "map" $value) (kindIs "map" (get $own $key)) -}}
    {{- include "gpunode.override" (dict "own" (get $own $key) "user" $value) -}}
  {{- else -}}
    {{- $_ := set $own $key (deepCopy $value) -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{/* Joins the lists `own` and `user` into YAML. An entry of the user's replaces the chart's with the same `key`. */}}
{{- define "gpunode.joined" -}}
{{- $user := .user | default list | uniq -}}
{{- $taken := list -}}
{{- range $user }}{{ $taken = append $taken (get . $.key | toString | trimSuffix "/") }}{{ end -}}
{{- $kept := list -}}
{{- range .own }}{{ if not (has (get . $.key) $taken) }}{{ $kept = append $kept . }}{{ end }}{{ end -}}
{{- concat $kept $user | default list | toYaml -}}
{{- end }}
