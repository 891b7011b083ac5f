# One row for each node, so that fleet views need not touch every GPU's series.
groups:
  - name: gpunode-fleet
    rules:
      - record: instance:gpunode_gpu_utilization_ratio:avg
        expr: avg by (job, instance) (gpunode_gpu_utilization_ratio{engine="compute"})
      - record: instance:gpunode_gpu_memory_used_bytes:sum
        expr: sum by (job, instance) (gpunode_gpu_memory_used_bytes)
      - record: instance:gpunode_gpu_memory_total_bytes:sum
        expr: sum by (job, instance) (gpunode_gpu_memory_total_bytes)
      - record: instance:gpunode_gpu_power_watts:sum
        expr: sum by (job, instance) (gpunode_gpu_power_watts)
      - record: instance:gpunode_gpu_temperature_celsius:max
        expr: max by (job, instance) (gpunode_gpu_temperature_celsius)
      - record: instance:gpunode_link_transmit_bytes:rate5m
        expr: sum by (job, instance) (rate(gpunode_link_transmit_bytes_total[5m]))
      - record: instance_model:gpunode_gpu_info:count
        expr: count by (job, instance, vendor, model, driver_version) (gpunode_gpu_info)
