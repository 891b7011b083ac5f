apiVersion: 1
providers:
  - name: gpunode
    folder: GPU nodes
    options:
      path: /var/lib/grafana/dashboards/gpunode
