{{- if not (has .Values.vendor (list "amd" "nvidia")) }}{{ fail "vendor must be amd or nvidia" }}{{ end -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "gpunode.name" . }}
  labels: {{- include "gpunode.labels" . | nindent 4 }}
data:
  config.yaml: | {{- include "gpunode.config" . | nindent 4 }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "gpunode.name" . }}
  labels: {{- include "gpunode.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "gpunode.labels" . | nindent 6 }}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  template:
    metadata:
      labels: {{- include "gpunode.labels" . | nindent 8 }}
      annotations:
        checksum/config: {{ include "gpunode.config" . | sha256sum }}
    spec:
      automountServiceAccountToken: false
      hostPID: {{ .Values.owners.processes }}
      {{- if and (eq .Values.vendor "nvidia") .Values.nvidia.runtimeClassName }}
      runtimeClassName: {{ .Values.nvidia.runtimeClassName }}
      {{- end }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      containers:
        - name: exporter
          image: {{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - --config.file=/etc/gpunode-exporter/config.yaml
            {{- if .Values.webConfigSecret }}
            - --web.config.file=/etc/gpunode-exporter-web/web.yaml
            {{- end }}
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: {{ eq .Values.vendor "nvidia" | ternary "all" "void" }}}
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          ports:
            - {name: metrics, containerPort: 19835}
          {{- range $probe, $path := dict "livenessProbe" "/-/healthy" "readinessProbe" "/-/ready" }}
          {{ $probe }}:
            {{- if $.Values.webConfigSecret }}
            tcpSocket: {port: metrics}
            {{- else }}
            httpGet: {path: {{ $path }}, port: metrics}
            {{- end }}
            timeoutSeconds: 5
          {{- end }}
          resources: {{ toJson .Values.resources }}
          securityContext:
            readOnlyRootFilesystem: true
            {{- if .Values.kernelLog }}
            privileged: true
            runAsUser: 0
            {{- else }}
            runAsNonRoot: {{ not .Values.owners.kubelet }}
            runAsUser: {{ .Values.owners.kubelet | ternary 0 65534 }}
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
            {{- end }}
          volumeMounts:
            - {name: config, mountPath: /etc/gpunode-exporter, readOnly: true}
            - {name: state, mountPath: /var/lib/gpunode-exporter}
            - {name: scratch, mountPath: /tmp, subPath: tmp}
            - {name: scratch, mountPath: /run/gpunode-exporter, subPath: run}
            {{- if .Values.owners.kubelet }}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            {{- end }}
            {{- if .Values.webConfigSecret }}
            - {name: web, mountPath: /etc/gpunode-exporter-web, readOnly: true}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: {{ include "gpunode.name" . }}}}
        - {name: scratch, emptyDir: {}}
        {{- if .Values.owners.kubelet }}
        # The folder and not the socket, which a restart of the kubelet replaces.
        - {name: pod-resources, hostPath: {path: {{ .Values.owners.podResourcesPath | quote }}, type: Directory}}
        {{- end }}
        {{- if .Values.stateHostPath }}
        - {name: state, hostPath: {path: {{ .Values.stateHostPath | quote }}, type: DirectoryOrCreate}}
        {{- else }}
        - {name: state, emptyDir: {}}
        {{- end }}
        {{- if .Values.webConfigSecret }}
        - {name: web, secret: {secretName: {{ .Values.webConfigSecret | quote }}}}
        {{- end }}
