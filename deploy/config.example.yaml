# Every key is optional. docs/reference/configuration.md lists them all; `gpunode-exporter check-config FILE` tests a file.
web:
  listen_address: ":19835"
  # disabled_families: [gpunode_gpu_clock_max_hertz, gpunode_link_errors_*]

log:
  level: info
  format: console

sampling:
  deadline: 2s
  # ignore_gpus: ["0000:03:00.0"]

amd:
  backend: auto
  # rocm_path: /opt/rocm-7.0.2
  slot_order: auto

nvidia:
  gpm: true

owners:
  # true names the user of each GPU, to anyone who can reach the port.
  user_names: false
