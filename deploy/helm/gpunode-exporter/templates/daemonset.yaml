{{- $selector := include "gpunode.selector" . | fromJson -}}
{{- $annotations := dict "checksum/config" (include "gpunode.config" . | sha256sum) "kubectl.kubernetes.io/default-container" "exporter" -}}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "gpunode.metadata" (dict "root" .) | nindent 2 }}
spec:
  selector:
    matchLabels: {{ toJson $selector }}
  updateStrategy:
    {{- /* Kubernetes accepts maxSurge only if maxUnavailable is 0. With hostNetwork it is ignored, as a second pod could never get the port. */}}
    {{- $surges := not (has (toString (.Values.rollingUpdate).maxSurge) (list "<nil>" "0" "0%")) }}
    {{- $update := dict "maxUnavailable" "10%" }}
    {{- if not (and $surges .Values.hostNetwork) }}
    {{- if $surges }}{{ $_ := set $update "maxUnavailable" 0 }}{{ end }}
    {{- include "gpunode.override" (dict "own" $update "user" .Values.rollingUpdate) }}
    {{- end }}
    rollingUpdate: {{ toJson $update }}
  template:
    metadata:
      {{- /* The selector's two labels cannot be changed. */}}
      labels: {{- include "gpunode.strings" (list .Values.podLabels $selector) | nindent 8 }}
      annotations: {{- include "gpunode.strings" (list $annotations .Values.podAnnotations) | nindent 8 }}
    spec:
      {{- with include "gpunode.serviceAccount" . }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      automountServiceAccountToken: {{ include "gpunode.mountsToken" . | default false }}
      hostPID: {{ hasKey .Values "hostPID" | ternary .Values.hostPID .Values.owners.processes }}
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- with include "gpunode.runtimeClass" . }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.podSecurityContext }}
      securityContext: {{- toYaml . | nindent 8 }}
      {{- end }}
      nodeSelector: {{- include "gpunode.strings" (list .Values.nodeSelector) | nindent 8 }}
      affinity: {{- include "gpunode.affinity" . | nindent 8 }}
      tolerations: {{- include "gpunode.tolerations" . | nindent 8 }}
      {{- if .Values.stateHostPath }}
      {{- $uid := include "gpunode.uid" . | default "65534" }}
      initContainers:
        # Gives the state folder to the exporter's uid, because the kubelet creates it for root, and an earlier pod may have
        # had another uid. With only CHOWN, root cannot enter another user's private folder, so it takes ownership first.
        - name: state-owner
          {{- include "gpunode.image" . | nindent 10 }}
          terminationMessagePolicy: FallbackToLogsOnError
          command:
            - sh
            - -ec
            - |
              state=/var/lib/gpunode-exporter
              chown 0 $state
              if [ -d $state/evidence ]; then
                chown -h 0 $state/evidence
                chown -hR {{ $uid }} $state/evidence
              fi
              if [ -e $state/state.json ]; then
                chown -h {{ $uid }} $state/state.json
              fi
              chown {{ $uid }} $state
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
          resources: {{- toYaml (.Values.resources | default dict) | nindent 12 }}
          securityContext:
            runAsUser: 0
            runAsNonRoot: false
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [CHOWN]}
            seccompProfile: {type: RuntimeDefault}
            {{- with (.Values.securityContext).seLinuxOptions }}
            seLinuxOptions: {{ toJson . }}
            {{- end }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/gpunode-exporter}
      {{- end }}
      containers:
        - name: exporter
          {{- include "gpunode.image" . | nindent 10 }}
          terminationMessagePolicy: FallbackToLogsOnError
          args: {{- include "gpunode.arguments" . | nindent 12 }}
          env: {{- include "gpunode.env" . | nindent 12 }}
          ports:
            - name: metrics
              containerPort: {{ include "gpunode.port" . }}
              {{- with include "gpunode.hostPort" . }}
              hostPort: {{ . }}
              {{- end }}
          {{- range $name, $path := dict "livenessProbe" "/-/healthy" "readinessProbe" "/-/ready" }}
          {{- if not (kindIs "invalid" (get $.Values $name)) }}
          {{ $name }}: {{- include "gpunode.probe" (dict "root" $ "path" $path "probe" (get $.Values $name)) | nindent 12 }}
          {{- end }}
          {{- end }}
          resources: {{- toYaml (.Values.resources | default dict) | nindent 12 }}
          securityContext: {{- include "gpunode.securityContext" . | nindent 12 }}
          volumeMounts: {{- include "gpunode.mounts" . | nindent 12 }}
      volumes: {{- include "gpunode.volumes" . | nindent 8 }}
