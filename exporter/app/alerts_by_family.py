"""The shipped alerts whose condition reads each family. Written by scripts/generate.py."""

ALERTS_BY_FAMILY = {
    "gpunode_check_status": [
        "GpuHealthRuleFailing",
        "GpuNodeDoctorError",
    ],
    "gpunode_collector_up": [
        "GpuExporterBlind",
    ],
    "gpunode_cufft_plan_duration_seconds": [
        "CufftPlansSlow",
    ],
    "gpunode_cufft_plan_slow_threshold_seconds": [
        "CufftPlansSlow",
    ],
    "gpunode_cufft_probe_failures_total": [
        "CufftProbeFailing",
    ],
    "gpunode_cufft_probe_outcome_info": [
        "CufftProbeFailing",
    ],
    "gpunode_exporter_paused": [
        "GpuVerdictUnknown",
    ],
    "gpunode_finding_incident_info": [
        "GpuFaultWatched",
        "GpuNeedsWatching",
        "XgmiCorrectedErrorsRising",
    ],
    "gpunode_finding_is_effect": [
        "GpuEccUncorrectable",
        "GpuLinkDown",
        "GpuMissing",
        "GpuNeedsAction",
        "GpuSeriousXid",
        "GpuUnresponsive",
        "NvswitchFault",
        "PcieFault",
        "RdmaCardFault",
        "XgmiUncorrectableErrors",
    ],
    "gpunode_finding_may_be_of_nvlink_domain": [
        "GpuEccUncorrectable",
        "GpuFaultWatched",
        "GpuLinkDown",
        "GpuMissing",
        "GpuNeedsAction",
        "GpuNeedsWatching",
        "GpuSeriousXid",
        "GpuUnresponsive",
        "NvlinkDomainNeedsWatching",
        "NvlinkDomainOutage",
        "NvswitchFault",
        "PcieFault",
        "RdmaCardFault",
        "XgmiUncorrectableErrors",
    ],
    "gpunode_finding_rank": [
        "GpuEccUncorrectable",
        "GpuLinkDown",
        "GpuMissing",
        "GpuNeedsAction",
        "GpuSeriousXid",
        "GpuUnresponsive",
        "NvswitchFault",
        "PcieFault",
        "RdmaCardFault",
        "XgmiUncorrectableErrors",
    ],
    "gpunode_finding_start_timestamp_seconds": [
        "DataPathNeedsWatching",
        "GpuEccCorrectedRising",
        "GpuEccUncorrectable",
        "GpuFaultWatched",
        "GpuLinkDown",
        "GpuMissing",
        "GpuNeedsAction",
        "GpuNeedsWatching",
        "GpuSeriousXid",
        "GpuThermalSlowdown",
        "GpuUnresponsive",
        "NvlinkDomainNeedsWatching",
        "NvlinkDomainOutage",
        "NvswitchFault",
        "PcieFault",
        "RdmaCardFault",
        "RdmaFabricNeedsWatching",
        "RdmaFabricOutage",
        "RdmaPortFault",
        "XgmiCorrectedErrorsRising",
        "XgmiUncorrectableErrors",
    ],
    "gpunode_first_fault_start_timestamp_seconds": [
        "GpuEccUncorrectable",
        "GpuFaultWatched",
        "GpuLinkDown",
        "GpuMissing",
        "GpuNeedsAction",
        "GpuNeedsWatching",
        "GpuSeriousXid",
        "GpuUnresponsive",
        "NvlinkDomainNeedsWatching",
        "NvlinkDomainOutage",
        "NvswitchFault",
        "PcieFault",
        "RdmaCardFault",
        "RdmaFabricNeedsWatching",
        "RdmaFabricOutage",
        "RdmaPortFault",
        "XgmiUncorrectableErrors",
    ],
    "gpunode_gpu_action": [
        "GpuVerdictUnknown",
    ],
    "gpunode_gpu_clock_hertz": [
        "GpuStraggler",
    ],
    "gpunode_gpu_die_clock_hertz": [
        "GpuStraggler",
    ],
    "gpunode_gpu_die_utilization_ratio": [
        "GpuStraggler",
    ],
    "gpunode_gpu_info": [
        "GpuEccUncorrectable",
        "GpuFaultWatched",
        "GpuLinkDown",
        "GpuMissing",
        "GpuNeedsAction",
        "GpuNeedsWatching",
        "GpuSeriousXid",
        "GpuStraggler",
        "GpuUnresponsive",
        "NvlinkDomainNeedsWatching",
        "NvlinkDomainOutage",
        "NvswitchFault",
        "PcieFault",
        "RdmaCardFault",
        "XgmiUncorrectableErrors",
    ],
    "gpunode_gpu_partition_info": [
        "GpuStraggler",
    ],
    "gpunode_gpu_pcie_receive_bytes_per_second": [
        "GpuJobStalled",
    ],
    "gpunode_gpu_pcie_transmit_bytes_per_second": [
        "GpuJobStalled",
    ],
    "gpunode_gpu_power_limit_watts": [
        "GpuJobStalled",
    ],
    "gpunode_gpu_power_watts": [
        "GpuJobStalled",
        "GpuStraggler",
    ],
    "gpunode_gpu_throttle_active": [
        "GpuJobStalled",
    ],
    "gpunode_gpu_utilization_ratio": [
        "GpuJobStalled",
        "GpuStraggler",
    ],
    "gpunode_gpus_expected": [
        "GpuExporterBlind",
        "GpuVerdictUnknown",
    ],
    "gpunode_gpus_usable": [
        "GpuExporterBlind",
    ],
    "gpunode_jit_cache_problem": [
        "JitCacheBroken",
        "JitCacheHung",
    ],
    "gpunode_job_gpu_share_ratio": [
        "GpuJobStalled",
    ],
    "gpunode_job_info": [
        "GpuJobStalled",
    ],
    "gpunode_link_receive_bytes_total": [
        "GpuJobStalled",
    ],
    "gpunode_link_transmit_bytes_total": [
        "GpuJobStalled",
    ],
    "gpunode_link_up": [
        "GpuJobStalled",
    ],
    "gpunode_node_action": [
        "GpuVerdictUnknown",
    ],
    "gpunode_rdma_port_info": [
        "GpuJobStalled",
    ],
    "gpunode_rdma_port_receive_bytes_total": [
        "GpuJobStalled",
    ],
    "gpunode_rdma_port_transmit_bytes_total": [
        "GpuJobStalled",
    ],
    "gpunode_rdma_port_up": [
        "GpuJobStalled",
        "GpuVerdictUnknown",
    ],
}
