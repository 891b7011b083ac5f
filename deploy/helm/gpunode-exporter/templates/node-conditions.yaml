{{- if (.Values.nodeConditions).enabled }}
{{- $config := include "gpunode.config" . | fromYaml }}
{{- $account := include "gpunode.serviceAccount" . }}
{{- $namespace := include "gpunode.namespace" . }}

{{- /* A daemon that misses or forgets a fault would tell a controller that a faulty node is healthy. */}}
{{- if not (and .Values.kernelLog ($config.health).read_kernel_log) }}
{{- fail "nodeConditions.enabled needs the kernel log: set kernelLog=true, and leave config.health.read_kernel_log on" }}
{{- end }}
{{- if not (include "gpunode.mayOpenKernelLog" .) }}
{{- fail "nodeConditions.enabled needs kernelLog's privileged container that runs as root, and your security context overrides that" }}
{{- end }}
{{- if not (and .Values.stateHostPath (regexMatch "^/var/lib/gpunode-exporter(/|$)" (toString $config.health.state_dir))) }}
{{- fail "nodeConditions.enabled needs findings to outlive the pod: set stateHostPath, and leave config.health.state_dir unset" }}
{{- end }}
{{- if eq $account "default" }}
{{- fail "nodeConditions.enabled needs a serviceAccount.name other than default, which other pods use too" }}
{{- end }}

{{- $conditions := list "GPUUnhealthy" "GPUNeedsReboot" "GPUNeedsReplacement" }}
{{- with ($config.kubernetes).ready_condition }}
{{- if has . (list "Ready" "MemoryPressure" "DiskPressure" "PIDPressure" "NetworkUnavailable") }}
{{- fail (printf "config.kubernetes.ready_condition cannot be %s, which is Kubernetes' own condition" .) }}
{{- end }}
{{- $conditions = append $conditions . }}
{{- end }}

{{- /* These objects have no namespace, so their name includes the release's namespace. */}}
{{- $name := printf "%s.%s" (include "gpunode.name" .) $namespace }}
{{- $metadata := include "gpunode.metadata" (dict "root" . "name" $name "clusterWide" true) }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- $metadata | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [nodes/status], verbs: [get, patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  # An event needs its pod's uid, which the kubelet's socket does not give.
  - {apiGroups: [""], resources: [pods], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {{- $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ quote $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ quote $account }}, namespace: {{ quote $namespace }}}
---
# The role alone would let each pod write the status of any node, and through that its labels and annotations.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{- $metadata | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes/status], operations: [UPDATE]}
  matchConditions:
    - name: is-the-exporter
      expression: request.userInfo.username == "system:serviceaccount:{{ $namespace }}:{{ $account }}"
  variables:
    - name: ownTypes
      expression: {{ toJson $conditions | quote }}
    - name: otherConditions
      expression: object.status.?conditions.orValue([]).filter(c, !(c.type in variables.ownTypes))
    - name: oldOtherConditions
      expression: oldObject.status.?conditions.orValue([]).filter(c, !(c.type in variables.ownTypes))
  validations:
    - message: gpunode-exporter may write only the node that its pod runs on
      reason: Forbidden
      expression: object.metadata.name in request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([])
    {{- /* The API server itself updates managedFields, and discards any change to the spec. */}}
    {{- range $part, $mayChange := dict "metadata" "managedFields" "status" "conditions" }}
    - message: gpunode-exporter may change nothing in the node's {{ $part }} but {{ $mayChange }}
      reason: Forbidden
      expression: >-
        [dyn(object.{{ $part }}), dyn(oldObject.{{ $part }})].all(fields, fields.all(key, key == "{{ $mayChange }}" ||
          (key in dyn(object.{{ $part }}) && key in dyn(oldObject.{{ $part }}) &&
            dyn(object.{{ $part }})[key] == dyn(oldObject.{{ $part }})[key])))
    {{- end }}
    - message: gpunode-exporter may change only the conditions {{ join ", " $conditions }}
      reason: Forbidden
      expression: >-
        variables.otherConditions.all(c, c in variables.oldOtherConditions) &&
        variables.oldOtherConditions.all(c, c in variables.otherConditions)
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{- $metadata | nindent 2 }}
spec:
  policyName: {{ quote $name }}
  validationActions: [Deny]
{{- end }}
