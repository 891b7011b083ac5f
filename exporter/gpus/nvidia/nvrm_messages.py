"""The events that NVIDIA's driver writes to the kernel log.

Each source is a file of NVIDIA/open-gpu-kernel-modules, unless it says otherwise.
"""

import re

from exporter.base.actions import Action
from exporter.core.kernel_event import DRIVER_LOADED, GPU, KernelEvent, Wording

# With MIG, the instance follows the address. Old drivers leave "PCI:" out. See kernel_rc.c.
XID = rf"NVRM: Xid \((?:PCI:)?{GPU}[^)]*\): "
# Users choose process names, so the text after this in a pattern must be longer than a name's 15 bytes.
PROCESS = r"(?:pid=[^ ]*, (?:name=.*, )?)?"
RESET_REQUIRED = "reset_required"
RESET = "Drain the node, then run gpunode-exporter reset ADDRESS, or reboot."
# What the driver puts before an internal message: in newer versions the GPU's number, which is no address, and then
# the name of the function.
INTERNAL = r"NVRM:? (?:GPU\d+ )?(?:\w+: )?"
# The first line of a message that has several. It names the GPU, and the later lines say what happened.
FIRST_OF_SEVERAL_LINES = re.compile(rf"NVRM: The NVIDIA GPU {GPU}.{{0,80}}")
RECOVERIES_IN_WORDS = {
    "reset_gpu": "a GPU reset",
    "reboot_node": "a reboot of the node",
    "drain_p2p": "a stop to peer-to-peer traffic",
    "recover_imex_domain": "a recovery of the IMEX domain",
    "other": "a recovery that this exporter does not recognise",
}


def _recovery_request(name: str, numbers: str, example: str, action: Action, next_step: str) -> KernelEvent:
    """Returns the event for one recovery action that Xid 154 announces. A failing GPU may not report it in NVML."""
    # The number is matched and not the words, which differ: 615 has "PF FLR" and "OS Reboot" for 1 and 2.
    wording = Wording(
        rf"{XID}154, {PROCESS}GPU recovery action changed from 0x\w+ \([^)]*\) to 0x(?:{numbers}) ",
        f"NVRM: Xid (PCI:0000:65:00): 154, GPU recovery action changed from 0x0 (None) to {example}",
        "gpu.c",
        "570 on",
    )
    meaning = f"Xid 154, in which the driver asks for {RECOVERIES_IN_WORDS[name]}"
    return KernelEvent(f"asks_{name}", meaning, (wording,), "xid", action, next_step, is_counted=False, is_effect=True)


# The finding "xid" becomes xid_serious or xid_notable, depending on the action.
EVENTS = (
    KernelEvent(
        "fell_off_bus",
        "that it fell off the bus",
        (
            Wording(
                rf"NVRM: GPU (?:at )?{GPU}.{{0,120}}?fallen off the bus",
                "NVRM: GPU 0000:65:00.0: GPU has fallen off the bus.",
                "osinit.c",
                "615",
            ),
            # For a GPU that is already gone when the driver loads. /dev/kmsg spells a line break as \x0a.
            Wording(
                rf"NVRM: The NVIDIA GPU {GPU}.{{0,120}}?fallen off the bus",
                r"NVRM: The NVIDIA GPU 0000:65:00.0\x0aNVRM: (PCI ID: 10de:2330) installed in this system has\x0a"
                "NVRM: fallen off the bus and is not responding to commands.",
                "osapi.c",
                "515",
            ),
        ),
        "fell_off_bus",
    ),
    KernelEvent(
        "nvlink_fatal",
        "a fatal NVLink error",
        (
            Wording(
                rf"{XID}(?:14[4-9]|150), {PROCESS}[\w/]+ +Fatal +XC\d +i\d+ +Link",
                "NVRM: Xid (PCI:0000:65:00): 149, NETIR_LINK_EVT  Fatal   XC0 i0 Link 01 (0x021425c6)",
                "the GPU's firmware, as kmsg.go of leptonai/gpud parses it",
                "those for NVLink 5",
            ),
        ),
        "fatal_error_logged",
        "reset",
        is_effect=True,
    ),
    KernelEvent(
        "start_failed",
        "that the driver could not start it",
        (
            Wording(
                rf"NVRM: GPU {GPU}: RmInitAdapter failed",
                "NVRM: GPU 0000:65:00.0: RmInitAdapter failed! (0x24:0x72:1568)",
                "osinit.c",
                "595",
            ),
        ),
        "gpu_start_failed",
    ),
    KernelEvent(
        "probe_failed",
        "that the driver could not initialise it",
        (
            # dmesg puts the second part on a line of its own, and rsyslog spells a line break as #012.
            Wording(
                rf"(?:NVRM: This PCI I/O region [^\\#]*(?:\\x0a|#012))? *NVRM: BAR\d is \d+M @ 0x\w+ \(PCI:{GPU}\)",
                r"NVRM: This PCI I/O region assigned to your NVIDIA device is invalid:\x0a"
                "NVRM: BAR0 is 0M @ 0x0 (PCI:0000:65:00.0)",
                "nv-pci.c",
                "515, 615",
            ),
            Wording(
                rf"NVRM: GPU {GPU}: rm_init_private_state\(\) failed",
                "NVRM: GPU 0000:65:00.0: rm_init_private_state() failed!",
                "nv-pci.c",
                "515",
            ),
        ),
    ),
    _recovery_request("reset_gpu", "1|4|6", "0x1 (PF FLR)", "reset", RESET),
    _recovery_request("reboot_node", "2|7", "0x2 (Node Reboot Required)", "reboot", "Drain the node and reboot it."),
    _recovery_request(
        "drain_p2p", "3", "0x3 (Drain P2P)", "watch", "It clears by itself once peer traffic has stopped."
    ),
    _recovery_request("recover_imex_domain", "5", "0x5 (Recover IMEX Domain)", "watch", "Restart nvidia-imex."),
    _recovery_request("other", r"[89a-f]|\w\w+", "0x9 (Unknown)", "drain", RESET),
    KernelEvent(
        "uvm_fatal",
        "a fatal error of the unified-memory driver",
        (
            Wording(
                rf"{INTERNAL}uvm encountered global fatal error",
                "NVRM: nvGpuOpsReportFatalError: uvm encountered global fatal error 0x60, "
                "requiring os reboot to recover.",
                "nv_gpu_ops.c",
                "not established",
            ),
        ),
        "fatal_error_on_node",
        "reboot",
        "No CUDA program can start. Drain the node and reboot it.",
        is_counted=False,
        is_effect=True,
    ),
    # The driver refuses work with NV_ERR_RESET_REQUIRED, 0x62, once a GPU's firmware has died or its state is fatal.
    # The same prefixes carry harmless statuses, such as NV_ERR_NO_MEMORY.
    KernelEvent(
        RESET_REQUIRED,
        "that a GPU needs a reset, without saying which",
        (
            Wording(
                rf"{INTERNAL}(?:Assertion|Check) failed: Reset required \[NV_ERR_RESET_REQUIRED\]",
                "NVRM: nvAssertOkFailedNoLog: Assertion failed: Reset required [NV_ERR_RESET_REQUIRED] (0x00000062) "
                "returned from status @ kernel_channel.c:2827",
                "nvassert.c",
                "595",
            ),
            Wording(
                rf"{INTERNAL}GspRm\w+ failed: (?:\w+=0x\w+; )*status=0x00000062\b",
                "NVRM: rpcRmApiFree_GSP: GspRmFree failed: hClient=0xc1d00001; hObject=0x5c000001; "
                "paramsStatus=0x00000000; status=0x00000062",
                "rpc.c",
                "595",
            ),
        ),
        "fatal_error_on_node",
        "reset",
        "Drain the node. Then run gpunode-exporter reset --all, or reboot.",
        is_counted=False,
        is_effect=True,
    ),
    KernelEvent(
        DRIVER_LOADED,
        "that the driver was loaded",
        (
            Wording(
                "NVRM: loading ",
                "NVRM: loading NVIDIA UNIX Open Kernel Module for x86_64  595.45.04",
                "nv.c",
                "595",
            ),
        ),
        is_counted=False,
    ),
)
