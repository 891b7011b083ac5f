# Every key is in docs/reference/configuration.md. After a change: systemctl reload gpunode-exporter

cufft:
  # Times a cuFFT plan, to detect a broken JIT cache. The probe needs libcufft, and runs only on an idle GPU. It never runs
  # while Slurm has a job on this node, or while a pod has the GPU.
  enabled: true

# Shows who is using each GPU. Anyone who can reach the port can then read the user names.
# owners:
#   user_names: true

# Checks the JIT caches of running jobs. It needs gpunode-exporter-helper.service to be enabled. Anyone who can reach the
# port can then read the name of each cache's user.
# jit_cache:
#   workloads: true

# Reports a fault if the node has fewer GPUs than this.
# health:
#   expected_gpus: 8
