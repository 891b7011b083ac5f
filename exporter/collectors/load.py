from exporter.collectors.family import Subject, per_gpu, per_partition


class LoadCollector(Subject):
    """How full and how busy each GPU is."""

    title = "Memory and activity"
    families = (
        per_gpu(
            "gpu_memory_total_bytes",
            "GPU memory (NVML MemoryInfo; amdgpu mem_info_vram_total).",
            lambda gpu: gpu.memory.total_bytes if gpu.memory else None,
        ),
        per_gpu(
            "gpu_memory_used_bytes",
            "GPU memory in use, without what is reported as reserved.",
            lambda gpu: gpu.memory.used_bytes if gpu.memory else None,
        ),
        per_gpu(
            "gpu_memory_free_bytes",
            "GPU memory that is neither used nor reserved.",
            lambda gpu: gpu.memory.free_bytes if gpu.memory else None,
        ),
        per_gpu(
            "gpu_memory_reserved_bytes",
            "GPU memory that the driver and firmware keep (NVIDIA).",
            lambda gpu: gpu.memory.reserved_bytes if gpu.memory else None,
        ),
        per_partition(
            "gpu_partition_memory_total_bytes", "A partition's memory.", lambda partition: partition.memory_total_bytes
        ),
        per_partition(
            "gpu_partition_memory_used_bytes",
            "A partition's memory in use (NVIDIA).",
            lambda partition: partition.memory_used_bytes,
        ),
        per_gpu(
            "gpu_utilization_ratio",
            "Share of the last second or less in which an engine was busy: compute, memory (the bus, not how full), "
            "encoder or decoder (NVML UtilizationRates; amdgpu average_gfx_activity and average_umc_activity).",
            lambda gpu: gpu.utilization_ratio,
            by=("engine",),
        ),
        per_gpu(
            "gpu_activity_ratio",
            "Use of a unit against its peak, averaged since the previous reading: graphics, sm, sm_occupancy, tensor, "
            "dram, fp64, fp32 or fp16 (NVML GPM, Hopper on).",
            lambda gpu: gpu.activity_ratio,
            by=("unit",),
        ),
    )
