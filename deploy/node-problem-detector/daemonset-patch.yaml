# Adds the exporter's plugin to the DaemonSet in the deployment/ folder of node-problem-detector's repository.
# It is a strategic merge patch. See docs/guides/kubernetes.md.
spec:
  template:
    spec:
      containers:
        - name: node-problem-detector
          # This replaces `args`. The upstream DaemonSet has its flags in `command`, but if yours uses `args`, repeat them here.
          args: [--config.custom-plugin-monitor=/gpunode/gpunode-pod.json]
          env:
            - name: GPUNODE_HOST
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            - {name: GPUNODE_PORT, value: "19835"}
          volumeMounts:
            - {name: gpunode, mountPath: /gpunode, readOnly: true}
      volumes:
        - name: gpunode
          configMap: {name: gpunode-check, defaultMode: 0555}
