"""The events that amdgpu writes to the kernel log. Each source is a file of Linux, under drivers/gpu/drm/amd."""

from exporter.base.actions import Action
from exporter.core.kernel_event import (
    DRIVER_LOADED,
    GPU,
    RESET,
    RESET_BY_DRIVER,
    RESET_BY_USER,
    RESET_SUCCEEDED,
    KernelEvent,
    Wording,
)

# Up to Linux 6.12 most lines name the driver twice. A RAS event's lines have its number in braces.
PREFIX = rf"amdgpu {GPU}: (?:amdgpu: |\[drm[^ ]*(?: \[amdgpu\]\])? |\*ERROR\* |\{{\d+\}} ?)*"
PLACE = r"(?:socket: \d+,? )?(?:die: \d+,? )?"
BOOT_ERROR_PLACE = r"socket: \d+, aid: \d+, (?:hbm: \d+, )?(?:fw_status: 0x\w+, )?"
BOOT_ERROR_STEP = "Drain the node and power-cycle it. If this GPU logs a boot error again, have it replaced."


def _line(pattern: str, example: str, source: str, versions: str = "6.1, 6.12, 7.2") -> Wording:
    return Wording(PREFIX + pattern, f"amdgpu 0000:65:00.0: {example}", source, versions)


def _errors(kind: str) -> tuple[Wording, ...]:
    """Returns the two forms of the line that reports RAS errors of this kind.

    Newer drivers log each change twice, as "new" and "in total". Older chips log only a total, at every query.
    """
    text = f"{kind} hardware errors detected in"
    return (
        _line(rf"{PLACE}[1-9]\d* new {text} \w+ block", f"1 new {text} umc block", "amdgpu/amdgpu_ras.c", "6.12, 7.2"),
        _line(rf"{PLACE}(?P<total>[1-9]\d*) {text} \w+ block", f"1 {text} umc block", "amdgpu/amdgpu_ras.c"),
    )


def _boot_error(name: str, text: str, action: Action = "reboot") -> KernelEvent:
    """Returns the event for one error that a GPU's boot firmware reports. It can keep the whole hive from starting."""
    wording = _line(BOOT_ERROR_PLACE + text, f"socket: 2, aid: 0, {text}", "amdgpu/amdgpu_ras.c", "those for MI300")
    meaning = f'the boot error "{text}"'
    return KernelEvent(name, meaning, (wording,), "fatal_error_logged", action, BOOT_ERROR_STEP, is_counted=False)


# Lines that look fatal are left out on purpose. "GPU recovery disabled." is logged on 7.2 at every load with
# gpu_recovery=0. A failure of one step of a reset ("ASIC reset failed") is followed by the reset's own result.
EVENTS = (
    # These lines come first when the driver probes a GPU, so they cannot clear a fault logged later in that probe.
    KernelEvent(
        DRIVER_LOADED,
        "that the driver is initialising it",
        (
            _line("Fetched VBIOS from ", "Fetched VBIOS from ROM", "amdgpu/amdgpu_bios.c"),
            _line(
                "initializing kernel modesetting ",
                "initializing kernel modesetting (IP DISCOVERY 0x1002:0x74A1 0x1002:0x74A1 0x00).",
                "amdgpu/amdgpu_device.c",
                "7.2",
            ),
        ),
        is_counted=False,
    ),
    KernelEvent(
        "ring_timeout",
        "a ring timeout",
        (
            _line(
                r"ring \S+ timeout",
                "ring sdma0 timeout, signaled seq=1, emitted seq=3",
                "amdgpu/amdgpu_job.c",
                "6.12, 7.2",
            ),
        ),
        "driver_recovered",
    ),
    KernelEvent(
        RESET,
        "a GPU reset",
        (_line("GPU reset begin", "GPU reset begin!", "amdgpu/amdgpu_device.c"),),
        "driver_recovered",
    ),
    # The sources are those of amdgpu/amdgpu_reset.h: 0 unknown, 1 a job, 2 RAS, 3 and 4 the schedulers, 5 the file
    # amdgpu_gpu_recover in debugfs, and 6 a user queue.
    KernelEvent(
        RESET_BY_USER,
        "a reset that a person asked for",
        (_line(r"GPU reset begin!\. Source: +5\b", "GPU reset begin!. Source:  5", "amdgpu/amdgpu_device.c", "7.2"),),
        is_counted=False,
    ),
    KernelEvent(
        RESET_BY_DRIVER,
        "a reset that the driver began",
        (
            _line(
                r"GPU reset begin!\. Source: +(?!5\b)\d",
                "GPU reset begin!. Source:  2",
                "amdgpu/amdgpu_device.c",
                "7.2",
            ),
        ),
        "driver_recovered",
        is_counted=False,
    ),
    KernelEvent(
        RESET_SUCCEEDED,
        "a reset that succeeded",
        (_line(r"GPU reset\(\d+\) succeeded!", "GPU reset(2) succeeded!", "amdgpu/amdgpu_device.c"),),
        is_counted=False,
    ),
    KernelEvent(
        "reset_failed",
        "a reset that failed",
        (
            _line(r"GPU reset\(\d+\) failed", "GPU reset(2) failed", "amdgpu/amdgpu_device.c"),
            _line("GPU Recovery Failed", "GPU Recovery Failed: -62", "amdgpu/amdgpu_job.c"),
            _line(r"GPU reset end with ret = -\d", "GPU reset end with ret = -62", "amdgpu/amdgpu_device.c"),
            _line("PCIe error recovery failed", "PCIe error recovery failed, err:-22", "amdgpu/amdgpu_device.c", "7.2"),
        ),
        "reset_failed",
    ),
    KernelEvent("ras_correctable", "correctable hardware errors", _errors("correctable")),
    KernelEvent("ras_uncorrectable", "uncorrectable hardware errors", _errors("uncorrectable"), "fatal_error_logged"),
    KernelEvent(
        "ras_fatal",
        "a fatal hardware error, which may be any GPU's",
        (
            _line(
                r"uncorrectable hardware error ?\(ERREVENT",
                "{1}uncorrectable hardware error(ERREVENT_ATHUB_INTERRUPT) detected!",
                "amdgpu/amdgpu_ras.c",
            ),
            _line(
                r"Uncorrectable hardware error\(ERREVENT",
                "{1} Uncorrectable hardware error(ERREVENT_ATHUB_INTERRUPT) detected!",
                "ras/ras_mgr/amdgpu_ras_sys.c",
                "7.2",
            ),
        ),
        "fatal_error_on_node",
    ),
    KernelEvent(
        "fell_off_bus",
        "that it was lost from the bus",
        (_line("device lost from bus!", "device lost from bus!", "amdgpu/amdgpu_device.c", "6.12, 7.2"),),
        "fell_off_bus",
    ),
    KernelEvent(
        "probe_failed",
        "that the driver could not initialise it",
        (_line("Fatal error during GPU init", "Fatal error during GPU init", "amdgpu/amdgpu_kms.c"),),
    ),
    _boot_error("boot_firmware_load", "firmware load failed at boot time"),
    _boot_error("boot_memory_training", "memory training failed"),
    _boot_error("boot_memory_test", "hbm memory test failed"),
    _boot_error("boot_memory_self_test", "hbm bist test failed"),
    _boot_error("boot_usr_cp_training", "usr cp link training failed"),
    _boot_error("boot_usr_dp_training", "usr dp link training failed"),
    _boot_error("boot_data_abort", "data abort exception"),
    _boot_error("boot_unknown_error", "unknown boot time errors"),
    _boot_error("boot_controller_error", "Boot Controller Generic Error"),
    # These may be a peer's fault: both ends of a link between GPUs can fail to train, and older drivers log the last
    # line before any of the others. The milder action lets a GPU with an error of its own lead the verdict's reason.
    _boot_error("boot_xgmi_training", "xgmi link training failed", "drain"),
    _boot_error("boot_wafl_training", "wafl link training failed", "drain"),
    _boot_error("boot_failed", "firmware boot failed", "drain"),
    KernelEvent(
        "vf_unrecoverable",
        "that its virtual function cannot recover",
        (
            _line(
                "VF is in an unrecoverable state",
                "VF is in an unrecoverable state. Runtime Services are halted.",
                "amdgpu/mxgpu_nv.c",
                "7.2",
            ),
        ),
        "fatal_error_logged",
        "reboot",
        "Drain the node, tell the owner of its host, and reboot it.",
    ),
    KernelEvent(
        "jobs_stopped",
        "that the driver has stopped its jobs permanently, as it does on an MI50 that it cannot reset",
        (_line("GPU jobs stop begin!", "GPU jobs stop begin!", "amdgpu/amdgpu_device.c"),),
        "fatal_error_logged",
        "reboot",
        "Drain the node and reboot it.",
        is_counted=False,
    ),
    KernelEvent(
        "thermal_throttle",
        "that it is throttled because of heat",
        (
            _line(
                r"WARN: GPU is throttled, expect performance decrease\. .*(?:Prochot|SOC|VR|HBM)",
                "WARN: GPU is throttled, expect performance decrease. HBM.",
                "pm/swsmu/smu13/smu_v13_0_6_ppt.c",
                "6.12, 7.2",
            ),
        ),
    ),
    KernelEvent(
        "firmware_hung",
        "that its power firmware has hung",
        (
            _line(
                "SMU is in hanged state",
                "SMU is in hanged state, failed to send smu message!",
                "pm/swsmu/smu_cmn.c",
                "6.12, 7.2",
            ),
        ),
        "fatal_error_logged",
        "reset",
    ),
    KernelEvent(
        "over_temperature",
        "that it passed its critical temperature",
        (
            _line(
                r"ERROR: GPU over temperature range\(SW CTF\)",
                "ERROR: GPU over temperature range(SW CTF) detected!",
                "pm/swsmu/amdgpu_smu.c",
            ),
            _line(
                "ERROR: GPU HW Critical Temperature Fault",
                "ERROR: GPU HW Critical Temperature Fault(aka CTF) detected!",
                "pm/swsmu/smu13/smu_v13_0.c",
            ),
        ),
        "over_temperature",
    ),
    KernelEvent(
        "bad_pages_exceeded",
        "that its bad pages have reached their limit",
        (
            _line(
                r"Saved bad pages \d+ reaches threshold value [1-9]",
                "Saved bad pages 129 reaches threshold value 128",
                "amdgpu/amdgpu_ras_eeprom.c",
            ),
            _line(
                r"RAS records:\d+ exceed threshold:[1-9]",
                "RAS records:129 exceed threshold:128",
                "amdgpu/amdgpu_ras_eeprom.c",
            ),
            _line("This GPU is in BAD status", "This GPU is in BAD status.", "amdgpu/amdgpu_ras_eeprom.c", "6.1, 6.12"),
        ),
        "bad_page_limit",
    ),
    # A chip with no threshold logs "RAS records:0 exceeds 90% of threshold:0" at each boot, which is no event.
    KernelEvent(
        "bad_pages_high",
        "that its bad pages are near their limit, or that it has bad pages and no limit",
        (
            _line(
                r"RAS records:[1-9]\d* exceeds 90% of",
                "RAS records:120 exceeds 90% of threshold:128",
                "amdgpu/amdgpu_ras_eeprom.c",
            ),
            _line(
                r"Saved bad pages [1-9]\d* reaches threshold value 0",
                "Saved bad pages 1 reaches threshold value 0",
                "amdgpu/amdgpu_ras_eeprom.c",
            ),
            _line(
                r"RAS records:[1-9]\d* exceed threshold:0",
                "RAS records:1 exceed threshold:0",
                "amdgpu/amdgpu_ras_eeprom.c",
            ),
        ),
        "bad_page_limit",
        "watch",
        "Check whether the GPU gains more bad pages, and plan to replace it. Then run gpunode-exporter ack.",
    ),
)
