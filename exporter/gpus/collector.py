"""The metrics of the GPUs."""

from collections.abc import Callable, Iterable, Iterator

from exporter.core.family import Family, FamilyCollector, Row, one_of, per_gpu, per_link, per_node, per_partition
from exporter.core.gpu import FABRIC_HEALTH, FABRIC_STATES, RECOVERY_ACTIONS, Gpu, Link
from exporter.core.report import Report
from exporter.gpus.vendors import VENDORS


def _identities(report: Report) -> Iterator[Row]:
    for gpu in report.snapshot.gpus:
        who = gpu.identity
        index = "" if who.index is None else str(who.index)
        card = who.model, who.uuid, who.serial, who.architecture, who.driver_version
        board = who.slot, who.vbios_version, who.part_number, who.nvlink_domain
        yield (gpu.address, gpu.vendor, index, *card, *board), 1


def _on_bus(report: Report) -> dict[str, int]:
    if report.snapshot.bus is None:
        return {}
    vendors = [device.vendor for device in report.snapshot.bus.values() if not device.passed_through]
    return {vendor: vendors.count(vendor) for vendor in VENDORS}


def _compute_capability(gpu: Gpu) -> float | None:
    capability = gpu.identity.compute_capability
    return float("{}.{}".format(*capability)) if capability else None


def _partition_activity(gpu: Gpu) -> dict[tuple[str, str], float]:
    return {
        (str(partition), unit): ratio
        for partition, ratios in gpu.partition_activity_ratio.items()
        for unit, ratio in ratios.items()
    }


def _link_traffic(direction: str, help: str, read: Callable[[Link], int | None]) -> Family:
    """Declares a counter of each link's traffic. A chip that has only a total gives it as the port `all`."""
    of_links = per_link(f"link_{direction}_bytes_total", help, read)

    def rows(report: Report) -> Iterable[Row]:
        totals: list[Row] = []
        for gpu in report.snapshot.gpus:
            if gpu.reading and gpu.reading.xgmi_bytes_total:
                totals.append(((gpu.address, "xgmi", "all"), gpu.reading.xgmi_bytes_total.get(direction)))
        return [*of_links.rows(report), *totals]

    return of_links._replace(rows=rows)


class InventoryCollector(FamilyCollector):
    """Which GPUs the node has, and which of them could be read."""

    title = "Inventory"
    families = (
        Family(
            "gpu_info",
            "A GPU's identity as last read, which is kept while the GPU is down. Labels that were never read are "
            "empty. `slot` is the GPU's position on the baseboard, and is empty for a PCIe card. `nvlink_domain` is "
            "the UUID.CLIQUE of an NVLink fabric that spans nodes, such as a GB200 rack.",
            (
                "gpu",
                "vendor",
                "index",
                "model",
                "uuid",
                "serial",
                "architecture",
                "driver_version",
                "slot",
                "vbios_version",
                "part_number",
                "nvlink_domain",
            ),
            _identities,
        ),
        per_node(
            "gpu_up",
            "1 if the GPU could be read.",
            lambda report: {
                gpu.address: gpu.reading is not None for gpu in report.snapshot.gpus if gpu.reading or gpu.failure
            },
            by=("gpu",),
        ),
        per_node(
            "gpu_failure_info",
            "The reason why the GPU could not be read.",
            lambda report: {(gpu.address, gpu.failure.reason): 1 for gpu in report.snapshot.gpus if gpu.failure},
            by=("gpu", "reason"),
        ),
        per_gpu(
            "gpu_missing_info",
            "A group of the GPU's values that is missing from /metrics, and the reason. The reason unsupported may be "
            "cached for a minute.",
            lambda gpu: {(part, gap.reason): 1 for part, gap in gpu.gaps.items()},
            by=("part", "reason"),
        ),
        per_node(
            "gpu_source_info",
            "The source that the GPU was read through: nvml, amdsmi, sysfs or demo.",
            lambda report: {(gpu.address, gpu.source): 1 for gpu in report.snapshot.gpus if gpu.source},
            by=("gpu", "source"),
        ),
        per_gpu(
            "gpu_suspended",
            "1 if the card is in runtime suspend. The exporter does not wake it, so it has no other values (AMD).",
            lambda gpu: gpu.suspended,
        ),
        per_node(
            "gpus_expected",
            "The number of GPUs that are on the PCI bus, are listed by a library or were seen earlier, or "
            "health.expected_gpus if that is higher.",
            lambda report: max(len(report.snapshot.gpus), report.config.health.expected_gpus or 0),
        ),
        per_node(
            "gpus_usable",
            "The number of GPUs that could be read.",
            lambda report: (
                None
                if report.snapshot.paused_until_seconds
                else sum(gpu.reading is not None for gpu in report.snapshot.gpus)
            ),
        ),
        per_node(
            "gpus_on_bus",
            "The number of GPUs on the PCI bus, without those reserved for virtual machines.",
            _on_bus,
            ("vendor",),
        ),
        per_gpu("gpu_compute_capability", "CUDA compute capability, such as 9.0 (NVIDIA).", _compute_capability),
        per_gpu(
            "gpu_persistence_mode_enabled",
            "1 if the driver keeps the GPU initialised while no process has it open (NVIDIA). Cached for a minute.",
            lambda gpu: gpu.persistence_mode,
        ),
        per_gpu("gpu_mig_enabled", "1 if MIG is on (NVIDIA).", lambda gpu: gpu.mig_enabled),
        per_partition(
            "gpu_partition_info",
            "A MIG GPU instance, or an AMD compute partition. A card that is not partitioned has none.",
            lambda partition: {(partition.profile, partition.uuid): 1},
            by=("profile", "uuid"),
        ),
    )


class LoadCollector(FamilyCollector):
    """How full and how busy each GPU is."""

    title = "Memory and activity"
    families = (
        per_gpu(
            "gpu_memory_total_bytes",
            "Total GPU memory (NVML MemoryInfo; amdgpu mem_info_vram_total).",
            lambda gpu: gpu.memory.total_bytes if gpu.memory else None,
        ),
        per_gpu(
            "gpu_memory_used_bytes",
            "GPU memory in use, not counting reserved memory.",
            lambda gpu: gpu.memory.used_bytes if gpu.memory else None,
        ),
        per_gpu(
            "gpu_memory_free_bytes",
            "GPU memory that is neither used nor reserved.",
            lambda gpu: gpu.memory.free_bytes if gpu.memory else None,
        ),
        per_gpu(
            "gpu_memory_reserved_bytes",
            "GPU memory that is reserved for the driver and firmware (NVIDIA).",
            lambda gpu: gpu.memory.reserved_bytes if gpu.memory else None,
        ),
        per_gpu(
            "gpu_host_memory_total_bytes",
            "System memory that the GPU may use as its own: AMD's GTT (mem_info_gtt_total), or all of the host's "
            "memory where it is unified, as on GB10. A node's GPUs share it, so do not add it up.",
            lambda gpu: gpu.host_memory.total_bytes if gpu.host_memory else None,
        ),
        per_gpu(
            "gpu_host_memory_used_bytes",
            "System memory that the GPU uses as its own: AMD's GTT (mem_info_gtt_used), or the sum over the GPU's "
            "processes where memory is unified.",
            lambda gpu: gpu.host_memory.used_bytes if gpu.host_memory else None,
        ),
        per_gpu(
            "gpu_host_memory_primary",
            "1 if the GPU's programs use the host's memory instead of VRAM, as on an APU or a GB10. Other GPUs have "
            "no series.",
            lambda gpu: 1 if gpu.host_memory and gpu.host_memory.is_primary else None,
        ),
        per_partition(
            "gpu_partition_memory_total_bytes",
            "A partition's total memory.",
            lambda partition: partition.memory_total_bytes,
        ),
        per_partition(
            "gpu_partition_memory_used_bytes",
            "A partition's memory in use (NVIDIA).",
            lambda partition: partition.memory_used_bytes,
        ),
        per_gpu(
            "gpu_utilization_ratio",
            "The share of the last second or less in which an engine was busy: compute, memory (the bus, not the "
            "space used), encoder or decoder (NVML UtilizationRates; amdgpu average_gfx_activity and "
            "average_umc_activity).",
            lambda gpu: gpu.utilization_ratio,
            by=("engine",),
        ),
        per_gpu(
            "gpu_activity_ratio",
            "A unit's activity as a share of its peak, averaged since the previous reading: graphics, sm, "
            "sm_occupancy, tensor, dram, fp64, fp32 or fp16 (NVML GPM, Hopper and later).",
            lambda gpu: gpu.activity_ratio,
            by=("unit",),
        ),
        per_gpu(
            "gpu_partition_activity_ratio",
            "A unit's activity as a share of the MIG instance's own peak, averaged since the previous reading. The "
            "units are those of gpu_activity_ratio (NVML GPM, Hopper and later).",
            _partition_activity,
            by=("partition", "unit"),
        ),
    )


class ThermalCollector(FamilyCollector):
    """Each GPU's temperatures, power and clocks, and the reasons why it is throttled."""

    title = "Temperature, power and clocks"
    families = (
        per_gpu(
            "gpu_temperature_celsius",
            "Temperature at a sensor: core (NVIDIA's GPU, AMD's edge), hotspot or memory. MI300 has no core sensor.",
            lambda gpu: gpu.temperature_celsius,
            by=("sensor",),
        ),
        per_gpu(
            "gpu_temperature_limit_celsius",
            "A sensor's limit: max_operating, slowdown or shutdown (NVML TemperatureThreshold; hwmon crit, "
            "emergency). Cached for a minute.",
            lambda gpu: gpu.temperature_limit_celsius,
            by=("sensor", "limit"),
        ),
        per_gpu(
            "gpu_temperature_margin_celsius",
            "Degrees left before the maximum operating temperature. It falls as the GPU heats (NVIDIA's T.Limit).",
            lambda gpu: gpu.temperature_margin_celsius,
        ),
        per_gpu(
            "gpu_temperature_margin_limit_celsius",
            "The margin at which a limit is reached. Compare it with the margin, never with a temperature (NVIDIA).",
            lambda gpu: gpu.temperature_margin_limit_celsius,
            by=("limit",),
        ),
        per_gpu(
            "gpu_fan_speed_ratio", "The fan's target speed, as a share of its maximum.", lambda gpu: gpu.fan_speed_ratio
        ),
        per_gpu("gpu_power_watts", "Power drawn (NVML PowerUsage; amdgpu socket power).", lambda gpu: gpu.power_watts),
        per_gpu(
            "gpu_power_limit_watts",
            "The enforced power cap (NVML EnforcedPowerLimit; hwmon power1_cap).",
            lambda gpu: gpu.power_limit_watts,
        ),
        per_gpu(
            "gpu_energy_joules_total",
            "Energy used since the driver loaded (NVML TotalEnergyConsumption; amdgpu energy_accumulator).",
            lambda gpu: gpu.energy_joules_total,
        ),
        per_gpu(
            "gpu_clock_hertz",
            "A clock's current frequency: graphics, memory, and on NVIDIA also sm and video. On AMD, graphics is the "
            "clock of the first die.",
            lambda gpu: gpu.clock_hertz,
            by=("clock",),
        ),
        per_gpu(
            "gpu_clock_max_hertz",
            "A clock's maximum frequency (NVIDIA). Cached until a reset or a reload.",
            lambda gpu: gpu.clock_max_hertz,
            by=("clock",),
        ),
        per_gpu(
            "gpu_throttle_active",
            "1 if the GPU is throttled for this reason: at this moment on NVIDIA, MI100 and MI200, and at any time "
            "since the previous reading on later AMD cards. idle and power_cap are normal.",
            lambda gpu: gpu.throttle_active,
            by=("reason",),
        ),
        per_gpu(
            "gpu_throttle_seconds_total",
            "Time for which the GPU has been throttled for this reason. NVIDIA's driver counts it. On AMD the "
            "exporter computes it from the firmware's ticks, starting with its second reading.",
            lambda gpu: gpu.throttle_seconds_total,
            by=("reason",),
        ),
        per_gpu(
            "gpu_throttle_ticks_total",
            "Firmware ticks during which the GPU was throttled for this reason (amdgpu residency_acc).",
            lambda gpu: gpu.throttle_ticks_total,
            by=("reason",),
        ),
        per_gpu(
            "gpu_firmware_ticks_total",
            "All firmware ticks. Divide gpu_throttle_ticks_total by this (amdgpu accumulation_counter).",
            lambda gpu: gpu.firmware_ticks_total,
        ),
    )


class ReliabilityCollector(FamilyCollector):
    """Memory errors and their repair. A GPU's blocks never overlap, so they can be summed."""

    title = "ECC and repair"
    families = (
        per_gpu(
            "ecc_errors_total",
            "ECC errors since the driver loaded: corrected, uncorrected or deferred. On NVIDIA the block is dram or "
            "sram, or all if the card cannot tell them apart. On AMD it is a RAS block: umc is the HBM, and xgmi_wafl "
            "counts the errors of every XGMI link.",
            lambda gpu: gpu.ecc_errors_total,
            by=("block", "severity"),
        ),
        per_gpu(
            "ecc_lifetime_errors_total",
            "ECC errors over the card's life, repaired ones included (NVML aggregate counts).",
            lambda gpu: gpu.ecc_lifetime_errors_total,
            by=("block", "severity"),
        ),
        per_gpu(
            "ecc_enabled",
            "1 if ECC is on. The mode is current, or pending for the setting after the next reset (NVIDIA).",
            lambda gpu: gpu.ecc_enabled,
            by=("mode",),
        ),
        per_gpu(
            "gpu_remapped_rows",
            "Memory rows replaced by spares, by the severity of the errors that caused it (NVIDIA, Ampere and later).",
            lambda gpu: gpu.remapped_rows,
            by=("severity",),
        ),
        per_gpu(
            "gpu_row_remap_failed",
            "1 if a row has ever failed to be remapped (NVIDIA).",
            lambda gpu: gpu.row_remap_failed,
        ),
        per_gpu(
            "gpu_bad_pages",
            "Memory pages with errors: retired, and on AMD also pending, failed (could not be retired) and unknown "
            "(an older amdgpu, which calls every page failed).",
            lambda gpu: gpu.bad_pages,
            by=("state",),
        ),
        per_gpu(
            "gpu_repair_pending",
            "1 if a repair is waiting for a GPU reset: row_remap, page_retirement, channel or tpc (NVIDIA). channel "
            "and tpc are read once a minute, and after an Xid or an ECC error.",
            lambda gpu: gpu.repair_pending,
            by=("repair",),
        ),
        per_gpu(
            "gpu_sram_threshold_exceeded",
            "1 if uncorrected SRAM errors have passed NVIDIA's threshold for an RMA (Ampere and later; needs root). "
            "It is read once a minute, and after an Xid or an ECC error.",
            lambda gpu: gpu.sram_threshold_exceeded,
        ),
        per_gpu(
            "gpu_memory_unrepairable",
            "1 if the driver can no longer repair the memory (NVIDIA, Hopper and later). It is read once a minute, "
            "and after an Xid or an ECC error.",
            lambda gpu: gpu.memory_unrepairable,
        ),
        per_gpu(
            "gpu_inforom_corrupt",
            "1 if the InfoROM, which stores the card's error history, is corrupt (NVIDIA). It is validated hourly.",
            lambda gpu: gpu.inforom_corrupt,
        ),
        per_gpu(
            "gpu_recovery_action",
            "1 for the recovery action that NVIDIA's driver requests. A healthy GPU has the action none.",
            lambda gpu: one_of(RECOVERY_ACTIONS, gpu.recovery_action),
            by=("action",),
        ),
    )


class LinkCollector(FamilyCollector):
    """Each XGMI and NVLink port. An AMD chip that counts only its total traffic reports it as the port `all`.

    XGMI counters include protocol overhead: a one-way copy shows as about 1.13 times its size in that direction, and
    0.57 times in the other.
    """

    title = "Links"
    families = (
        per_link(
            "link_info",
            "A link, and the GPU at its other end. peer is empty if that is a switch, or is not known for certain.",
            lambda link: {link.peer: 1},
            by=("peer",),
        ),
        per_link(
            "link_up",
            "1 if the link is up or asleep, and 0 if it is down or disabled. A PCIe card with no NVLink bridge fitted "
            "may give 0 for every link.",
            lambda link: link.up,
        ),
        per_link(
            "link_capacity_bytes_per_second",
            "The link's bandwidth in one direction.",
            lambda link: link.capacity_bytes_per_second,
        ),
        _link_traffic(
            "receive",
            "Bytes received (amdgpu xgmi_read_data_acc, with protocol overhead; NVML field 139, or 204 on Blackwell).",
            lambda link: link.receive_bytes_total,
        ),
        _link_traffic(
            "transmit",
            "Bytes sent (amdgpu xgmi_write_data_acc, with protocol overhead; NVML field 138, or 202 on Blackwell).",
            lambda link: link.transmit_bytes_total,
        ),
        per_link(
            "link_errors_total",
            "NVLink errors: replay, recovery and crc up to Hopper; recovery, failed_recovery, receive, integrity, "
            "effective and symbol on Blackwell. XGMI errors are the ECC block xgmi_wafl.",
            lambda link: link.errors_total,
            by=("error",),
        ),
        per_gpu(
            "gpu_worst_link_bit_error_ratio",
            "The highest effective bit error rate among the NVLinks that are up (Blackwell and later). 0 means no "
            "errors.",
            lambda gpu: gpu.worst_link_bit_error_ratio,
        ),
        per_gpu(
            "gpu_c2c_errors_total",
            "Errors of the C2C links between the GPU and its Grace CPU: crc, replay and back_to_back_replay.",
            lambda gpu: gpu.c2c_errors_total,
            by=("error",),
        ),
        per_gpu(
            "gpu_fabric_state",
            "1 for the state of the GPU's registration with the NVLink fabric.",
            lambda gpu: one_of(FABRIC_STATES, gpu.fabric_state),
            by=("state",),
        ),
        per_gpu(
            "gpu_fabric_health",
            "1 for the NVLink fabric's health. It is the driver's own summary from driver 580, and before that any "
            "fault in the health mask makes it unhealthy.",
            lambda gpu: one_of(FABRIC_HEALTH, gpu.fabric_health),
            by=("state",),
        ),
    )


class PcieCollector(FamilyCollector):
    """Each GPU's link to the host.

    Healthy cards lower the generation when idle, and many cloud cards use half width.
    """

    title = "PCIe"
    families = (
        per_gpu("gpu_pcie_generation", "The PCIe generation in use.", lambda gpu: gpu.pcie_generation),
        per_gpu(
            "gpu_pcie_max_generation",
            "The highest PCIe generation of the card (AMD), or of the card and its host together (NVIDIA). On NVIDIA "
            "it is cached until a reset or a reload.",
            lambda gpu: gpu.pcie_max_generation,
        ),
        per_gpu("gpu_pcie_width_lanes", "PCIe lanes in use.", lambda gpu: gpu.pcie_width_lanes),
        per_gpu(
            "gpu_pcie_max_width_lanes",
            "The card's maximum number of PCIe lanes. On NVIDIA it is cached until a reset or a reload.",
            lambda gpu: gpu.pcie_max_width_lanes,
        ),
        per_gpu(
            "gpu_pcie_errors_total",
            "PCIe link events: replay, replay_rollover, recovery, and on AMD nak_sent and nak_received.",
            lambda gpu: gpu.pcie_errors_total,
            by=("error",),
        ),
        per_gpu(
            "gpu_pcie_receive_bytes_per_second",
            "PCIe traffic to the GPU, averaged since the previous reading (NVML GPM, Hopper and later).",
            lambda gpu: gpu.pcie_receive_bytes_per_second,
        ),
        per_gpu(
            "gpu_pcie_transmit_bytes_per_second",
            "PCIe traffic from the GPU, averaged since the previous reading (NVML GPM, Hopper and later).",
            lambda gpu: gpu.pcie_transmit_bytes_per_second,
        ),
    )
