# GKE Standard, with the driver that GKE installs. Pod Security level: privileged.
# GKE's runtime does not add the driver to containers, so the pod mounts it from the host, as GKE's own device plugin does.
vendor: nvidia

nvidia:
  runtimeClassName: ""

affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: cloud.google.com/gke-accelerator, operator: Exists}

# Only a privileged container may open a GPU that it has not reserved, so this applies even with restricted.yaml.
securityContext:
  privileged: true

extraEnv:
  - {name: LD_LIBRARY_PATH, value: /usr/local/nvidia/lib64}
  # This is the image's PATH plus the folder of nvidia-smi, which `gpunode-exporter reset` runs.
  - {name: PATH, value: "/opt/gpunode-exporter/bin:/usr/local/bin:/usr/bin:/bin:/usr/local/nvidia/bin"}
extraVolumes:
  - {name: nvidia, hostPath: {path: /home/kubernetes/bin/nvidia, type: DirectoryOrCreate}}
  # On a new node, the pod starts before the driver has created its device files, so it needs the host's /dev.
  - {name: dev, hostPath: {path: /dev, type: Directory}}
extraVolumeMounts:
  - {name: nvidia, mountPath: /usr/local/nvidia, readOnly: true}
  - {name: dev, mountPath: /dev}
