# Every key is in docs/reference/configuration.md. After a change: systemctl reload gpunode-exporter

cufft:
  # It runs only on an idle GPU, never while Slurm has a job here or a pod has the GPU, and only if it finds libcufft.
  enabled: true

# Names the user of each GPU, to anyone who can reach the port:
# owners:
#   user_names: true

# With gpunode-exporter-helper.service enabled. This names the user of each cache in the same way:
# jit_cache:
#   workloads: true

# health:
#   expected_gpus: 8
