"""Describes each finding in a short phrase that follows the name of a GPU, or "The node"."""

from exporter.health.causes import is_off_the_bus
from exporter.health.state import Finding

WORDS = {
    "gpu_missing": "is missing",
    "gpu_start_failed": "could not be started by its driver",
    "gpu_unresponsive": "does not answer",
    "gpu_slow": "is slow to answer",
    "xid_serious": "logged a serious Xid",
    "xid_notable": "logged an Xid that is worth watching",
    "fell_off_bus": "fell off the bus",
    "reset_failed": "could not be reset by its driver",
    "fatal_error_logged": "logged a fatal error",
    "over_temperature": "passed its critical temperature",
    "bad_page_limit": "has too many bad memory pages",
    "driver_recovered": "hung, and its driver began a recovery",
    "recovery_action": "needs a recovery, according to its driver",
    "fabric_unhealthy": "has an unhealthy NVLink fabric",
    "fabric_not_joined": "has not joined the NVLink fabric",
    "ecc_uncorrectable": "has uncorrectable memory errors",
    "ecc_deferred": "has deferred memory errors",
    "ecc_corrected_rising": "has rising corrected memory errors",
    "ecc_corrected_storm": "has a storm of corrected memory errors",
    "repair_pending": "has a memory repair pending",
    "repair_failed": "has memory that cannot be repaired",
    "ecc_disabled": "has ECC turned off",
    "inforom_corrupt": "has a corrupt InfoROM",
    "memory_leaked": "has memory in use by no process",
    "link_down": "has a link down",
    "xgmi_uncorrectable": "has uncorrectable XGMI errors",
    "xgmi_corrected_rising": "has rising corrected XGMI errors",
    "link_errors_rising": "has rising NVLink errors",
    "link_recovering": "has had to recover an NVLink",
    "link_bit_errors": "has an NVLink with a high bit error rate",
    "c2c_errors_rising": "has rising errors on its link to the CPU",
    "pcie_narrow": "has lost PCIe lanes",
    "pcie_replays_rising": "has rising PCIe replays",
    "pcie_fatal_error": "had a fatal PCIe error",
    "thermal_slowdown": "is slowed down by heat",
    "power_brake": "is slowed down by a power brake",
    "repeat_offender": "keeps failing",
    "gpus_too_few": "has too few GPUs",
    "cuda_unusable": "cannot start CUDA",
    "fatal_error_on_node": "logged a fatal error of one of its GPUs",
    "nvswitch_missing": "has lost an NVSwitch",
    "sxid_serious": "has an NVSwitch that logged a fatal error",
    "sxid_notable": "has an NVSwitch that logged an error",
    "pcie_path_narrow": "has a PCIe link that has lost lanes",
    "pcie_path_slow": "has a slow PCIe link",
    "pcie_errors_rising": "has rising PCIe errors",
    "rdma_card_missing": "has lost an RDMA card",
    "rdma_firmware_stopped": "has an RDMA card whose firmware has stopped",
    "rdma_port_down": "has an RDMA port down",
    "rdma_port_slow": "has a slow RDMA port",
    "rdma_port_flapping": "has an RDMA port that keeps dropping",
    "rdma_errors_rising": "has rising RDMA errors",
    "rdma_other_port_down": "has an RDMA port down that jobs may not need",
}
# These phrases follow "The XGMI link between GPU 1 and GPU 2".
LINK_WORDS = {
    "link_down": "is down",
    "xgmi_uncorrectable": "has uncorrectable errors",
    "xgmi_corrected_rising": "has rising corrected errors",
    "link_errors_rising": "has rising errors",
    "link_recovering": "has had to recover",
}


def cause_in_words(finding: Finding) -> str:
    """Returns what has happened, such as "fell off the bus", or "logged Xid 119 (GSP timeout)"."""
    if finding.name.startswith("xid_"):
        if is_off_the_bus(finding):
            return WORDS["fell_off_bus"]
        return f"logged {finding.evidence.partition(', then ')[0]}"
    return WORDS.get(finding.name, f"has {finding.name}")
