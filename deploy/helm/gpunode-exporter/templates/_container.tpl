{{/* The parts of the exporter's container. */}}

{{- define "gpunode.image" -}}
{{- /* A tag such as 20260301 is a number, and only toJson prints it without an exponent. */ -}}
{{- $tag := .Values.image.tag | default .Chart.AppVersion -}}
image: {{ printf "%s:%s" .Values.image.repository (kindIs "string" $tag | ternary $tag (toJson $tag)) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "gpunode.arguments" -}}
{{- $own := dict "--config.file" "/etc/gpunode-exporter/config.yaml" -}}
{{- if .Values.webConfigSecret }}{{ $_ := set $own "--web.config.file" "/etc/gpunode-exporter-web/web.yaml" }}{{ end -}}
{{- $address := (.Values.service).address | default (printf ":%s" (include "gpunode.port" .)) -}}
{{- if ne $address ":19835" }}{{ $_ := set $own "--web.listen-address" $address }}{{ end -}}
{{- $user := .Values.arguments | default list -}}
{{- range $user }}{{ $_ := unset $own (splitList "=" . | first) }}{{ end -}}
{{- $arguments := list -}}
{{- range $flag, $value := $own }}{{ $arguments = append $arguments (printf "%s=%s" $flag $value) }}{{ end -}}
{{- $arguments = concat $arguments $user -}}
{{- include "gpunode.checkListenPort" (dict "root" . "flags" (join " " $arguments)) -}}
{{- toYaml $arguments -}}
{{- end }}

{{/*
Fails unless the exporter listens on service.port. The probes and the scrapes use that port, so the pod would otherwise
never be ready. Takes `root` and `flags`.
*/}}
{{- define "gpunode.checkListenPort" -}}
{{- $port := include "gpunode.port" .root -}}
{{- $addresses := contains "--web.listen-address" .flags | ternary .flags ((.root.Values.config).web).listen_address -}}
{{- if and $addresses (not (regexMatch (printf ":%s\\b" $port) (toString $addresses))) -}}
  {{- fail (printf "the exporter must listen on service.port, which is %s: set that, and not only the address" $port) -}}
{{- end -}}
{{- end }}

{{- define "gpunode.env" -}}
{{- $devices := dict "name" "NVIDIA_VISIBLE_DEVICES" "value" (eq .Values.vendor "nvidia" | ternary "all" "void") -}}
{{- $libraries := dict "name" "NVIDIA_DRIVER_CAPABILITIES" "value" "compute,utility" -}}
{{- $node := dict "name" "NODE_NAME" "valueFrom" (dict "fieldRef" (dict "fieldPath" "spec.nodeName")) -}}
{{- include "gpunode.joined" (dict "key" "name" "own" (list $devices $libraries $node) "user" .Values.extraEnv) -}}
{{- end }}

{{/* Returns the port to open on the node, or nothing. */}}
{{- define "gpunode.hostPort" -}}
{{- $port := include "gpunode.port" . -}}
{{- with .Values.hostPort -}}
  {{- $hostPort := kindIs "bool" . | ternary $port (int . | toString) -}}
  {{- if and $.Values.hostNetwork (ne $hostPort $port) }}{{ fail "with hostNetwork, hostPort must equal service.port: change one, or set hostNetwork=false" }}{{ end -}}
  {{- $hostPort -}}
{{- end -}}
{{- end }}

{{/* Returns a probe, from `root`, `path` and the user's `probe`. The user's handler replaces the chart's. */}}
{{- define "gpunode.probe" -}}
{{- $user := .probe | default dict -}}
{{- $own := dict "timeoutSeconds" 5 -}}
{{- if or $user.tcpSocket (and .root.Values.webConfigSecret (not (or $user.httpGet $user.exec $user.grpc))) -}}
  {{- $_ := set $own "tcpSocket" (dict "port" "metrics") -}}
{{- else if not (or $user.exec $user.grpc) -}}
  {{- $_ := set $own "httpGet" (dict "path" .path "port" "metrics") -}}
{{- end -}}
{{- include "gpunode.override" (dict "own" $own "user" $user) -}}
{{- toYaml $own -}}
{{- end }}

{{/* Returns the uid that the values ask for, or nothing if it is left to the image or the platform. */}}
{{- define "gpunode.uid" -}}
{{- $settings := dict -}}
{{- if or .Values.kernelLog (include "gpunode.asksKubelet" .) }}{{ $_ := set $settings "runAsUser" 0 }}{{ end -}}
{{- range list .Values.podSecurityContext .Values.securityContext -}}
  {{- if not (kindIs "invalid" (.).runAsUser) }}{{ $_ := set $settings "runAsUser" .runAsUser }}{{ end -}}
{{- end -}}
{{- if hasKey $settings "runAsUser" }}{{ int64 $settings.runAsUser }}{{ end -}}
{{- end }}

{{/* Returns the container's security context. The chart's defaults adapt to the user's settings, so that they never conflict. */}}
{{- define "gpunode.securityContext" -}}
{{- $user := .Values.securityContext | default dict -}}
{{- $pod := .Values.podSecurityContext | default dict -}}
{{- $uid := include "gpunode.uid" . -}}
{{- $own := dict "readOnlyRootFilesystem" true "runAsNonRoot" (and (ne $uid "0") (ne (toString $pod.runAsNonRoot) "false")) -}}
{{- if $uid }}{{ $_ := set $own "runAsUser" (int64 $uid) }}{{ end -}}
{{- if dig "privileged" .Values.kernelLog $user -}}
  {{- $_ := set $own "privileged" true -}}
{{- else -}}
  {{- $added := ($user.capabilities).add | default list -}}
  {{- $_ := set $own "allowPrivilegeEscalation" (or (has "SYS_ADMIN" $added) (has "CAP_SYS_ADMIN" $added)) -}}
  {{- $_ = set $own "capabilities" (dict "drop" (list "ALL")) -}}
  {{- if not $pod.seccompProfile }}{{ $_ = set $own "seccompProfile" (dict "type" "RuntimeDefault") }}{{ end -}}
{{- end -}}
{{- include "gpunode.override" (dict "own" $own "user" (omit $user "runAsUser")) -}}
{{- if and $own.runAsNonRoot (eq $uid "0") -}}
  {{- fail "securityContext.runAsNonRoot cannot go with uid 0, which kernelLog and owners.kubelet need. For metrics alone, add values/restricted.yaml" -}}
{{- end -}}
{{- if and $own.privileged (eq (toString $own.allowPrivilegeEscalation) "false") -}}
  {{- fail "securityContext.allowPrivilegeEscalation cannot be false in a privileged container, which kernelLog needs. For metrics alone, add values/restricted.yaml" -}}
{{- end -}}
{{- toYaml $own -}}
{{- end }}

{{/* Returns "true" if the container may open /dev/kmsg, or else nothing. */}}
{{- define "gpunode.mayOpenKernelLog" -}}
{{- if and (eq (include "gpunode.uid" .) "0") (include "gpunode.securityContext" . | fromYaml).privileged }}true{{ end -}}
{{- end }}

{{- define "gpunode.ownMounts" -}}
- {name: config, mountPath: /etc/gpunode-exporter, readOnly: true}
- {name: state, mountPath: /var/lib/gpunode-exporter}
- {name: scratch, mountPath: /tmp, subPath: tmp}
- {name: scratch, mountPath: /run/gpunode-exporter, subPath: run}
{{- if include "gpunode.asksKubelet" . }}
- {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
{{- end }}
{{- if .Values.webConfigSecret }}
- {name: web, mountPath: /etc/gpunode-exporter-web, readOnly: true}
{{- end }}
{{- end }}

{{- define "gpunode.mounts" -}}
{{- $user := concat (.Values.extraVolumeMounts | default list) (.Values.volumeMounts | default list) -}}
{{- include "gpunode.joined" (dict "key" "mountPath" "own" (include "gpunode.ownMounts" . | fromYamlArray) "user" $user) -}}
{{- end }}

{{- define "gpunode.ownVolumes" -}}
- {name: config, configMap: {name: {{ include "gpunode.name" . | quote }}}}
- {name: scratch, emptyDir: {}}
{{- if include "gpunode.asksKubelet" . }}
# This mounts the folder, because the kubelet replaces the socket in it when it restarts.
- {name: pod-resources, hostPath: {path: {{ .Values.kubeletPath | default .Values.owners.podResourcesPath | quote }}, type: Directory}}
{{- end }}
{{- if .Values.stateHostPath }}
- {name: state, hostPath: {path: {{ .Values.stateHostPath | quote }}, type: DirectoryOrCreate}}
{{- else }}
- {name: state, emptyDir: {}}
{{- end }}
{{- if .Values.webConfigSecret }}
- {name: web, secret: {secretName: {{ .Values.webConfigSecret | quote }}}}
{{- end }}
{{- end }}

{{- define "gpunode.volumes" -}}
{{- $user := concat (.Values.extraVolumes | default list) (.Values.volumes | default list) (.Values.extraConfigMapVolumes | default list) -}}
{{- range .Values.extraHostVolumes }}{{ $user = append $user (dict "name" .name "hostPath" (dict "path" .hostPath)) }}{{ end -}}
{{- include "gpunode.joined" (dict "key" "name" "own" (include "gpunode.ownVolumes" . | fromYamlArray) "user" $user) -}}
{{- end }}
