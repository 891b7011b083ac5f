# Totals for each node, so that fleet dashboards need not read every GPU's series.
groups:
  - name: gpunode-fleet
    rules:
      - record: instance:gpunode_gpu_utilization_ratio:avg
        expr: avg by (job, instance) (gpunode_gpu_utilization_ratio{engine="compute"})
      # If all of a node's GPUs use host memory, this counts host memory. The GPUs share one total.
      - record: instance:gpunode_gpu_memory_used_bytes:sum
        expr: >-
          sum by (job, instance) (gpunode_gpu_memory_used_bytes unless gpunode_gpu_host_memory_primary)
          or sum by (job, instance) (gpunode_gpu_host_memory_used_bytes and gpunode_gpu_host_memory_primary)
      - record: instance:gpunode_gpu_memory_total_bytes:sum
        expr: >-
          sum by (job, instance) (gpunode_gpu_memory_total_bytes unless gpunode_gpu_host_memory_primary)
          or max by (job, instance) (
            gpunode_gpu_host_memory_total_bytes and gpunode_gpu_host_memory_primary and gpunode_gpu_host_memory_used_bytes)
      - record: instance:gpunode_gpu_power_watts:sum
        expr: sum by (job, instance) (gpunode_gpu_power_watts)
      - record: instance:gpunode_gpu_temperature_celsius:max
        expr: max by (job, instance) (gpunode_gpu_temperature_celsius)
      - record: instance:gpunode_link_transmit_bytes:rate5m
        expr: sum by (job, instance) (rate(gpunode_link_transmit_bytes_total[5m]))
      - record: instance:gpunode_rdma_port_up:sum
        expr: sum by (job, instance) (gpunode_rdma_port_up)
      - record: instance:gpunode_rdma_port_capacity_bytes_per_second:sum
        expr: sum by (job, instance) (gpunode_rdma_port_capacity_bytes_per_second)
      - record: instance:gpunode_rdma_port_transmit_bytes:rate5m
        expr: sum by (job, instance) (rate(gpunode_rdma_port_transmit_bytes_total[5m]))
      - record: instance:gpunode_rdma_port_wire_errors:rate5m
        expr: sum by (job, instance) (rate(gpunode_rdma_port_errors_total{error=~"symbol|receive|link_recovery|link_integrity"}[5m]))
      - record: instance:gpunode_pcie_errors:rate5m
        expr: sum by (job, instance) (rate(gpunode_pcie_errors_total[5m]))
      - record: instance:gpunode_sxid_errors:rate5m
        expr: sum by (job, instance) (rate(gpunode_sxid_errors_total[5m]))
      - record: instance_model:gpunode_gpu_info:count
        expr: count by (job, instance, vendor, model, driver_version) (topk by (job, instance, gpu) (1, gpunode_gpu_info))

  - name: gpunode-owners
    rules:
      # A partition's share is its fraction of the card's memory. AMD partitions can each report the entire memory.
      - record: partition:gpunode_gpu_share:ratio
        expr: >-
          gpunode_gpu_partition_memory_total_bytes / on (job, instance, gpu) group_left ()
          (sum by (job, instance, gpu) (gpunode_gpu_partition_memory_total_bytes)
            > on (job, instance, gpu) gpunode_gpu_memory_total_bytes
            or on (job, instance, gpu) gpunode_gpu_memory_total_bytes)
          or max by (job, instance, gpu) (gpunode_gpu_owner_info{partition=""})
      # One series for each owner, however many sources report it. A Slurm job uses its process's series, unless only
      # the prolog knows its partition. A pod's process has only ids, so the kubelet's name for the pod is preferred.
      - record: owner_partition:gpunode_distinct_owner:group
        expr: >-
          group by (job, instance, gpu, partition, source, user, slurm_job, namespace, pod, unit) (
            topk by (job, instance, gpu, partition, slurm_job) (1,
              gpunode_gpu_owner_info{slurm_job!="", source="process"}
              unless (gpunode_gpu_owner_info{partition=""}
                and on (job, instance, gpu, slurm_job) gpunode_gpu_owner_info{partition!=""})
              or on (job, instance, gpu, partition, slurm_job) gpunode_gpu_owner_info{slurm_job!="", source!="process", user!=""}
              or on (job, instance, gpu, partition, slurm_job) gpunode_gpu_owner_info{slurm_job!="", source!="process"})
            or gpunode_gpu_owner_info{source="kubelet"})
          or group by (job, instance, gpu, partition, source, user, namespace, pod, unit, pod_uid) (
            topk by (job, instance, gpu, partition, pod_uid) (1, gpunode_gpu_owner_info{source="process", slurm_job="", pod_uid!=""})
            unless on (job, instance, gpu) gpunode_gpu_owner_info{source="kubelet"})
          or group by (job, instance, gpu, partition, source, user, namespace, pod, unit, container) (
            gpunode_gpu_owner_info{source!="kubelet", slurm_job="", pod_uid=""})
      - record: owner_partition:gpunode_gpu_owner_info:max
        expr: max without (pod_uid, container) (owner_partition:gpunode_distinct_owner:group)
      # A shared GPU or partition is divided equally between its owners.
      - record: owner_partition:gpunode_claimed_share:ratio
        expr: >-
          sum without (pod_uid, container) (owner_partition:gpunode_distinct_owner:group
          / on (job, instance, gpu, partition) group_left ()
            count by (job, instance, gpu, partition) (owner_partition:gpunode_distinct_owner:group)
          * on (job, instance, gpu, partition) group_left () partition:gpunode_gpu_share:ratio)
      - record: owner_gpu:gpunode_claimed_share:ratio
        expr: sum without (partition) (owner_partition:gpunode_claimed_share:ratio)
      # An owner with no known partition counts as using the entire card, so the shares are scaled to add up to one
      # card.
      - record: owner_gpu:gpunode_gpu_share:ratio
        expr: >-
          owner_gpu:gpunode_claimed_share:ratio / on (job, instance, gpu) group_left ()
          clamp_min(sum by (job, instance, gpu) (owner_gpu:gpunode_claimed_share:ratio), 1)
      - record: owner:gpunode_gpus:sum
        expr: sum by (source, user, namespace) (owner_gpu:gpunode_gpu_share:ratio)
      # Each owner's use of an AMD card, from the utilisation of its partitions, if that is known for all of the card's
      # owners.
      - record: owner_gpu:gpunode_partition_use:ratio
        expr: >-
          sum without (partition) (owner_partition:gpunode_claimed_share:ratio
            * on (job, instance, gpu, partition) group_left () gpunode_gpu_partition_utilization_ratio)
          unless on (job, instance, gpu) (owner_partition:gpunode_claimed_share:ratio
            unless on (job, instance, gpu, partition) gpunode_gpu_partition_utilization_ratio)
      # Each owner's use of a GPU, from the driver's samples of its processes, or from partitions that it does not
      # share.
      - record: owner_gpu:gpunode_measured_use:ratio
        expr: >-
          sum by (job, instance, gpu, source, user, slurm_job, namespace, pod, unit) (
            gpunode_gpu_owner_utilization_ratio{source="process"}
            unless (gpunode_gpu_owner_utilization_ratio{slurm_job="", pod_uid!=""}
              and on (job, instance, gpu) gpunode_gpu_owner_info{source="kubelet"})
            or on (job, instance, gpu, slurm_job)
              topk by (job, instance, gpu, slurm_job) (1, gpunode_gpu_owner_utilization_ratio{source="prolog"}))
          or (owner_gpu:gpunode_partition_use:ratio unless ignoring (partition) (owner_partition:gpunode_claimed_share:ratio
            and on (job, instance, gpu, partition)
            count by (job, instance, gpu, partition) (owner_partition:gpunode_claimed_share:ratio) > 1))
      # Pods that the kubelet names divide the use that was measured for all pods. Without samples, the owners divide
      # the utilisation of their partition, or else of the GPU.
      - record: owner_gpu:gpunode_unmeasured_use:ratio
        expr: >-
          owner_gpu:gpunode_gpu_share:ratio{source="kubelet"}
          / on (job, instance, gpu) group_left () sum by (job, instance, gpu) (owner_gpu:gpunode_gpu_share:ratio{source="kubelet"})
          * on (job, instance, gpu) group_left () sum by (job, instance, gpu) (
            gpunode_gpu_owner_utilization_ratio{slurm_job="", pod_uid!=""} or 0 * gpunode_gpu_owner_utilization_ratio)
          or (owner_gpu:gpunode_partition_use:ratio unless owner_gpu:gpunode_measured_use:ratio)
          or (owner_gpu:gpunode_gpu_share:ratio
            * on (job, instance, gpu) group_left () gpunode_gpu_utilization_ratio{engine="compute"}
            unless on (job, instance, gpu) (gpunode_gpu_owner_utilization_ratio or owner_gpu:gpunode_partition_use:ratio))
      - record: owner:gpunode_busy_gpus:sum
        expr: sum by (source, user, namespace) (owner_gpu:gpunode_measured_use:ratio or owner_gpu:gpunode_unmeasured_use:ratio)
      # The part of the owners' use that was split evenly instead of measured. The comparison allows for rounding, since
      # six sixths add up to just under 1.
      - record: owner:gpunode_evenly_split_busy_gpus:sum
        expr: >-
          sum by (source, user, namespace) (owner_gpu:gpunode_unmeasured_use:ratio and owner_gpu:gpunode_gpu_share:ratio < 0.999)
      # A Slurm job's source changes when it opens or closes the GPU, so it is recognised by its id.
      # The owner of AMD partitions is idle if they all are, whatever the rest of the card does.
      - record: owner_gpu:gpunode_gpu_idle:ratio
        expr: >-
          (owner_gpu:gpunode_gpu_share:ratio and owner_gpu:gpunode_gpu_share:ratio offset 30m
            or owner_gpu:gpunode_gpu_share:ratio{slurm_job!=""}
            and on (job, instance, gpu, slurm_job) owner_gpu:gpunode_gpu_share:ratio offset 30m)
          and on (job, instance, gpu) (owner_gpu:gpunode_partition_use:ratio
            or max_over_time(gpunode_gpu_utilization_ratio{engine="compute"}[30m]) < 0.02)
          unless ignoring (partition) (owner_partition:gpunode_claimed_share:ratio
            and on (job, instance, gpu, partition) max_over_time(gpunode_gpu_partition_utilization_ratio[30m]) >= 0.02)
      # Records the time during a job's first 2 minutes. The Owners dashboard uses it to detect that a job's name was
      # reused.
      - record: job:gpunode_starting_timestamp_seconds:max
        expr: >-
          time() * group by (job, instance, slurm_job, namespace, pod) (
            gpunode_job_gpu_seconds_total <= 120 * sum without (gpu) (gpunode_job_gpu_share_ratio))

  # The names of the owners of each GPU that has a finding. They are joined into one series, so that a join to the
  # findings does not duplicate rows. alerts.yml records the names.
  - name: gpunode-finding-owners
    rules:
      - record: owner_gpu:gpunode_finding_owner:group
        expr: owner_gpu:gpunode_owner:group and on (job, instance, gpu) gpunode_finding_start_timestamp_seconds
      - record: gpu:gpunode_finding_first_owner:group
        expr: topk by (job, instance, gpu) (1, owner_gpu:gpunode_finding_owner:group)
      # PromQL cannot join any number of series into one text, so this names two and counts the rest.
      - record: gpu:gpunode_finding_owners:group
        expr: >-
          group by (job, instance, gpu, owners) (label_replace(label_join(
            gpu:gpunode_finding_first_owner:group
            * on (job, instance, gpu) group_left (second) label_replace(
              topk by (job, instance, gpu) (1, owner_gpu:gpunode_finding_owner:group unless gpu:gpunode_finding_first_owner:group),
              "second", "$1", "owner", "(.*)")
            * on (job, instance, gpu) group_left (rest) label_replace(
              count_values by (job, instance, gpu) ("rest", count by (job, instance, gpu) (owner_gpu:gpunode_finding_owner:group) - 2),
              "rest", "and $1 more", "rest", "(.*)"),
            "owners", ", ", "owner", "second", "rest"),
            "owners", "$1", "owners", "(.*), and 0 more")
          or on (job, instance, gpu) label_replace(gpu:gpunode_finding_first_owner:group, "owners", "$1", "owner", "(.*)"))
