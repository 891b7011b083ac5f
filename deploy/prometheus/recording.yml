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

  - name: gpunode-owners
    rules:
      # A partition counts as its part of the card's memory. AMD's partitions can each report all of it.
      - record: partition:gpunode_gpu_share:ratio
        expr: >-
          gpunode_gpu_partition_memory_total_bytes / on (job, instance, gpu) group_left ()
          (sum by (job, instance, gpu) (gpunode_gpu_partition_memory_total_bytes)
            > on (job, instance, gpu) gpunode_gpu_memory_total_bytes
            or on (job, instance, gpu) gpunode_gpu_memory_total_bytes)
          or max by (job, instance, gpu) (gpunode_gpu_owner_info{partition=""})
      - record: owner_partition:gpunode_gpu_owner_info:max
        expr: max by (job, instance, gpu, partition, source, user, slurm_job, namespace, pod, unit) (gpunode_gpu_owner_info)
      # What is shared counts for each of its owners in equal parts.
      - record: owner_gpu:gpunode_gpu_share:ratio
        expr: >-
          sum without (partition) (owner_partition:gpunode_gpu_owner_info:max
          / on (job, instance, gpu, partition, source) group_left ()
            count by (job, instance, gpu, partition, source) (owner_partition:gpunode_gpu_owner_info:max)
          * on (job, instance, gpu, partition) group_left () partition:gpunode_gpu_share:ratio)
      - record: owner:gpunode_gpus:sum
        expr: sum by (source, user, namespace) (owner_gpu:gpunode_gpu_share:ratio)
      - record: owner:gpunode_busy_gpus:sum
        expr: >-
          sum by (source, user, namespace) (owner_gpu:gpunode_gpu_share:ratio
          * on (job, instance, gpu) group_left () gpunode_gpu_utilization_ratio{engine="compute"})
      - record: owner_gpu:gpunode_gpu_idle:ratio
        expr: >-
          owner_gpu:gpunode_gpu_share:ratio and owner_gpu:gpunode_gpu_share:ratio offset 30m
          and on (job, instance, gpu) max_over_time(gpunode_gpu_utilization_ratio{engine="compute"}[30m]) < 0.02
