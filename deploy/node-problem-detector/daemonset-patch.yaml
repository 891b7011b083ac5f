# A strategic merge patch for the DaemonSet in the detector's own deployment/. See docs/guides/kubernetes.md.
spec:
  template:
    spec:
      containers:
        - name: node-problem-detector
          # That DaemonSet has its other flags in `command`. If yours has `args`, repeat them here.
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
