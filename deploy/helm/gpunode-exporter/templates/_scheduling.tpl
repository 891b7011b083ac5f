{{/* The helpers that decide on which nodes the pod runs. */}}

{{- define "gpunode.runtimeClass" -}}
{{- if hasKey .Values "runtimeClassName" -}}
  {{- .Values.runtimeClassName | default "" -}}
{{- else if eq .Values.vendor "nvidia" -}}
  {{- (.Values.nvidia).runtimeClassName | default "" -}}
{{- end -}}
{{- end }}

{{/* Lists the taints to tolerate. The pod must run on a node that is out of service, or nothing could clear its conditions. */}}
{{- define "gpunode.toleratedTaints" -}}
- nvidia.com/gpu
- amd.com/gpu
# AMD's GPU operator
- amd-gpu-unhealthy
# Karpenter
- karpenter.sh/disrupted
# NodeHealthCheck's Self Node Remediation, in its newer and older releases
- remediation.medik8s.io/self-node-remediation
- medik8s.io/remediation
- node.kubernetes.io/out-of-service
# The rule in deploy/remediation/node-readiness-controller.yaml
- readiness.k8s.io/gpu-unhealthy
{{- end }}

{{- define "gpunode.tolerations" -}}
{{- $own := list -}}
{{- if ne (toString .Values.defaultTolerations) "false" -}}
  {{- range include "gpunode.toleratedTaints" . | fromYamlArray -}}
    {{- $own = append $own (dict "key" . "operator" "Exists") -}}
  {{- end -}}
{{- end -}}
{{- include "gpunode.joined" (dict "key" "key" "own" $own "user" .Values.tolerations) -}}
{{- end }}

{{/*
Returns the user's affinity, with the added requirement that the GPU Operator's label is "true" or absent. A node needs to
match only one term, so each of the user's terms becomes two. Nothing is added where the user's term or nodeSelector
already names the label.
*/}}
{{- define "gpunode.affinity" -}}
{{- $affinity := deepCopy (.Values.affinity | default dict) -}}
{{- $label := "nvidia.com/gpu.deploy.client" -}}
{{- $leaves := ne (toString (.Values.nvidia).leaveForDriverUpgrades) "false" -}}
{{- if and (eq .Values.vendor "nvidia") $leaves (not (hasKey (.Values.nodeSelector | default dict) $label)) -}}
  {{- $allowed := list (dict "key" $label "operator" "In" "values" (list "true")) (dict "key" $label "operator" "DoesNotExist") -}}
  {{- $terms := list -}}
  {{- range $term := (($affinity.nodeAffinity).requiredDuringSchedulingIgnoredDuringExecution).nodeSelectorTerms | default (list dict) -}}
    {{- $expressions := $term.matchExpressions | default list -}}
    {{- $keys := list -}}
    {{- range $expressions }}{{ $keys = append $keys .key }}{{ end -}}
    {{- if has $label $keys -}}
      {{- $terms = append $terms $term -}}
    {{- else -}}
      {{- range $allowed -}}
        {{- $terms = append $terms (set (deepCopy $term) "matchExpressions" (append $expressions .)) -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
  {{- $required := dict "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms) -}}
  {{- include "gpunode.override" (dict "own" $affinity "user" (dict "nodeAffinity" $required)) -}}
{{- end -}}
{{- toYaml $affinity -}}
{{- end }}
