# Every key is optional, and the values that are not commented out are the defaults.
# docs/reference/configuration.md lists all the keys. To test a file, run: gpunode-exporter check-config FILE
web:
  listen_address: ":19835"
  # Metrics to leave out of /metrics.
  # disabled_families: [gpunode_gpu_clock_max_hertz, gpunode_link_errors_*]

log:
  level: info
  format: console

sampling:
  # How long each GPU has to answer.
  deadline: 2s
  # GPUs that are neither read nor reported as missing, such as a display card.
  # ignore_gpus: ["0000:03:00.0"]

amd:
  # auto reads from both sysfs and the AMD SMI library.
  backend: auto
  # Set this if ROCm is not found.
  # rocm_path: /opt/rocm-7.0.2
  # auto names the peer of an XGMI link only where the driver's order of links is certain.
  slot_order: auto

nvidia:
  # Reads SM, tensor, DRAM and PCIe activity, on Hopper and later.
  gpm: true

owners:
  # If this is true, anyone who can reach the port can see the name of each GPU's user.
  user_names: false
