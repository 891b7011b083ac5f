# Every key is in docs/configuration.md. After a change: systemctl reload gpunode-exporter

cufft:
  # It runs only on an idle GPU, and only if it finds libcufft.
  enabled: true

# With gpunode-exporter-helper.service enabled:
# jit_cache:
#   workloads: true

# health:
#   expected_gpus: 8
