"""What cards answer, as keys of the stand-in library.

Memory, temperatures, power, clocks, PCIe and the absence of features follow public nvidia-smi captures in
utkuozdemir/nvidia_gpu_exporter and influxdata/telegraf. Counters, serials and anything that those lack are made up.
Ids come from pynvml's constants, so that they check the numbers in the exporter.
"""

import uuid
from dataclasses import dataclass

import pynvml

MIB = 1 << 20
UINT, ULL, INT = 1, 3, 5


@dataclass
class Profile:
    driver: str
    cuda: int
    keys: dict


def field(name, value, value_type=ULL, scope=0):
    number = name if isinstance(name, int) else getattr(pynvml, f"NVML_FI_DEV_{name}")
    return {f"field/{number}/{scope}": value if str(value).startswith("!") else (value, value_type)}


def card(name, architecture, capability, memory_mib, celsius, watts, limit_watts, pcie):
    keys = {
        "Name": name,
        "Architecture": getattr(pynvml, f"NVML_DEVICE_ARCH_{architecture}"),
        "CudaComputeCapability": capability,
        "Temperature/0": celsius,
        "PowerUsage": round(watts * 1000),
        "TotalEnergyConsumption": 123_456_789,
        "UtilizationRates": (0, 0),
        "EncoderUtilization": (0, 167000),
        "DecoderUtilization": (0, 167000),
        "CurrentClocksEventReasons": 0x1,
        "CurrentClocksThrottleReasons": 0x1,
        "PcieReplayCounter": 0,
        "ComputeMode": 0,
        "PersistenceMode": 1,
        "VirtualizationMode": 0,
        "ValidateInforom": 0,
        "PerformanceState": 0,
        "ComputeRunningProcesses": (),
        "ProcessUtilization": (),
        **field("PERF_POLICY_POWER", 0),
        **field("PERF_POLICY_THERMAL", 0),
    }
    names = ("CurrPcieLinkGeneration", "MaxPcieLinkGeneration", "CurrPcieLinkWidth", "MaxPcieLinkWidth")
    keys |= dict(zip(names, pcie, strict=True))
    if memory_mib:
        keys["MemoryInfo"] = tuple(mib * MIB for mib in memory_mib)
    if limit_watts:
        keys["EnforcedPowerLimit"] = keys["PowerManagementLimit"] = limit_watts * 1000
    return keys


def power_settings(minimum, maximum):
    """In watts. The card is at its default, which is its maximum."""
    watts = {"MIN": minimum, "MAX": maximum, "DEFAULT": maximum, "REQUESTED": maximum}
    return {key: it for name in watts for key, it in field(f"POWER_{name}_LIMIT", watts[name] * 1000, UINT).items()}


def clocks(now, highest):
    """Each in the order graphics, SM, memory, video."""
    both = {"ClockInfo": now, "MaxClockInfo": highest}
    return {f"{call}/{kind}": mhz for call, values in both.items() for kind, mhz in enumerate(values) if mhz}


def margin(now, slowdown, shutdown):
    return {
        "MarginTemperature": now,
        **field("TEMPERATURE_SLOWDOWN_TLIMIT", slowdown, INT),
        **field("TEMPERATURE_SHUTDOWN_TLIMIT", shutdown, INT),
        **field("TEMPERATURE_GPU_MAX_TLIMIT", 0, INT),
        **field("GET_GPU_RECOVERY_ACTION", 0, UINT),
    }


def ecc(severity, location, count, *, lifetime=False):
    kind = getattr(pynvml, f"NVML_MEMORY_ERROR_TYPE_{severity.upper()}")
    period = pynvml.NVML_AGGREGATE_ECC if lifetime else pynvml.NVML_VOLATILE_ECC
    return {f"MemoryErrorCounter/{kind}/{period}/{getattr(pynvml, f'NVML_MEMORY_LOCATION_{location.upper()}')}": count}


def fields_like_getters(gpu):
    """The fields that NVIDIA's header gives as another way to a getter's value. They fail when their getter does."""
    fields = {}

    def add(names, answer, value_type):
        if answer is not None:
            values = answer if isinstance(answer, tuple) else [answer] * len(names)
            for name, value in zip(names, values, strict=True):
                fields.update(field(name, value, value_type))

    add(["ECC_CURRENT", "ECC_PENDING"], gpu.get("EccMode"), UINT)
    add([f"REMAPPED_{name}" for name in ("COR", "UNC", "PENDING", "FAILURE")], gpu.get("RemappedRows"), UINT)
    add(["TOTAL_ENERGY_CONSUMPTION"], gpu.get("TotalEnergyConsumption"), ULL)
    add(["POWER_CURRENT_LIMIT"], gpu.get("EnforcedPowerLimit"), UINT)
    capability = gpu.get("CudaComputeCapability")
    if isinstance(capability, tuple) and capability <= (8, 0):
        add(["POWER_INSTANT"], gpu.get("PowerUsage"), UINT)
    else:
        add(["POWER_AVERAGE"], gpu.get("PowerUsage"), UINT)
        # The getter gives the average here, and the instant's power differs from it.
        add(["POWER_INSTANT"], 12_345, UINT)
    for severity, bits in enumerate(("SBE", "DBE")):
        for period, span in enumerate(("VOL", "AGG")):
            keys = [f"MemoryErrorCounter/{severity}/{period}/{location}" for location in ECC_LOCATIONS]
            counts = [gpu[key] for key in keys if key in gpu]
            total = next((count for count in counts if isinstance(count, str)), None) or sum(counts)
            key = f"TotalEccErrors/{severity}/{period}"
            add([f"ECC_{bits}_{span}_TOTAL"], gpu.get(key, total if counts else None), ULL)
    return fields


ECC_LOCATIONS = (pynvml.NVML_MEMORY_LOCATION_DRAM, pynvml.NVML_MEMORY_LOCATION_SRAM)
CLEAN_ECC = {"EccMode": (1, 1)} | {
    key: 0
    for severity in ("corrected", "uncorrected")
    for location in ("dram", "sram")
    for lifetime in (False, True)
    for key in ecc(severity, location, 0, lifetime=lifetime)
}
NO_REMAPS = {"RemappedRows": (0, 0, 0, 0), "RepairStatus": (0, 0)}
GPM = {
    "GpmSupport": 1,
    f"gpm/{pynvml.NVML_GPM_METRIC_SM_UTIL}": 91.5,
    f"gpm/{pynvml.NVML_GPM_METRIC_GRAPHICS_UTIL}": 99,
    f"gpm/{pynvml.NVML_GPM_METRIC_SM_OCCUPANCY}": 25,
    f"gpm/{pynvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL}": 62.5,
    f"gpm/{pynvml.NVML_GPM_METRIC_DRAM_BW_UTIL}": 37.5,
    f"gpm/{pynvml.NVML_GPM_METRIC_PCIE_TX_PER_SEC}": 100,
    f"gpm/{pynvml.NVML_GPM_METRIC_PCIE_RX_PER_SEC}": 3000,
    f"gpm/{pynvml.NVML_GPM_METRIC_NVLINK_TOTAL_TX_PER_SEC}": 200,
    f"gpm/{pynvml.NVML_GPM_METRIC_NVLINK_TOTAL_RX_PER_SEC}": 5000,
}


def nvlinks(count, megabytes_per_second, counters):
    keys = field("NVLINK_LINK_COUNT", count, UINT)
    for link in range(count):
        keys[f"NvLinkState/{link}"] = 1
        keys[f"NvLinkRemoteDeviceType/{link}"] = pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH
        keys |= field("NVLINK_GET_STATE", 1, UINT, link) | field("NVLINK_GET_SPEED", megabytes_per_second, UINT, link)
        for name, value in counters.items():
            keys |= field(f"NVLINK_{name}", value(link), ULL, link)
    return keys


HOPPER_COUNTERS = {
    "THROUGHPUT_DATA_RX": lambda link: 1000 + link,
    "THROUGHPUT_DATA_TX": lambda link: 2000 + link,
    **{f"ERROR_DL_{name}": lambda link: 0 for name in ("REPLAY", "RECOVERY", "CRC")},
}
# On Hopper these succeed, and stay 0 whatever the links count (DataDog/datadog-agent, pull 55966).
LINK_ERROR_TOTALS = {
    key: value
    for name in ("CRC_FLIT", "CRC_DATA", "REPLAY", "RECOVERY")
    for key, value in field(f"NVLINK_{name}_ERROR_COUNT_TOTAL", 0).items()
}
OTHER_POLICIES = {
    key: value
    for name in ("SYNC_BOOST", "BOARD_LIMIT", "LOW_UTILIZATION", "RELIABILITY")
    for key, value in field(f"PERF_POLICY_{name}", 0).items()
}
BLACKWELL_ERRORS = {
    "recovery": "COUNT_LINK_RECOVERY_SUCCESSFUL_EVENTS",
    "failed_recovery": "COUNT_LINK_RECOVERY_FAILED_EVENTS",
    "receive": "COUNT_RCV_ERRORS",
    "integrity": "COUNT_LOCAL_LINK_INTEGRITY_ERRORS",
    "effective": "COUNT_EFFECTIVE_ERRORS",
    "symbol": "COUNT_SYMBOL_ERRORS",
}
BLACKWELL_COUNTERS = {
    "COUNT_RCV_BYTES": lambda link: 5000 + link,
    "COUNT_XMIT_BYTES": lambda link: 6000 + link,
    "COUNT_EFFECTIVE_BER": lambda link: 15 << 8 | 255,  # no errors
    **{name: lambda link: 0 for name in BLACKWELL_ERRORS.values()},
}
UNDAMAGED = {"SramEccErrorStatus": 0, "UnrepairableMemoryFlag": 0}
MIG_OFF = {"MigMode": (0, 0), "MaxMigDeviceCount": 7}
HGX = CLEAN_ECC | NO_REMAPS | UNDAMAGED | GPM | MIG_OFF | {"GpuFabricInfo": (3, 0, 1, 3, 0x1AA)}
HOPPER = (
    HGX
    | nvlinks(18, 26562, HOPPER_COUNTERS)
    | LINK_ERROR_TOTALS
    | OTHER_POLICIES
    | power_settings(200, 700)
    | clocks((1980, 1980, 2619, 1755), (1980, 1980, 2619, 1545))
    | {key: value for number in (269, 270, 271) for key, value in field(number, 0).items()}
)
RACK_UUID = "7b968a6d-c8aa-45e1-9e07-e1e51be99c31"
C2C_ERRORS = {"crc": "INTR", "replay": "REPLAY", "back_to_back_replay": "REPLAY_B2B"}


def nvlink_domain(cluster_uuid, clique):
    return {"FabricDomain": (*uuid.UUID(cluster_uuid).bytes, clique)}


def c2c_links(count):
    keys = field("C2C_LINK_COUNT", count, UINT)
    for link in range(count):
        for name in C2C_ERRORS.values():
            keys |= field(f"C2C_LINK_ERROR_{name}", 0, scope=link)
    return keys


GRACE_BLACKWELL = (
    HGX
    | nvlinks(18, 53125, BLACKWELL_COUNTERS)
    | c2c_links(5)
    | nvlink_domain(RACK_UUID, 32766)
    | {"TemperatureThreshold/0": 95, "TemperatureThreshold/1": 90, "TemperatureThreshold/3": 85}
    | field("GET_GPU_RECOVERY_ACTION", 0, UINT)
)

PROFILES = {
    "H100": Profile(
        "590.48.01",
        13010,
        card("NVIDIA H100 80GB HBM3", "HOPPER", (9, 0), (81559, 479, 19818), 59, 631.95, 700, (5, 5, 16, 16))
        | HOPPER
        | margin(26, -2, -8)
        | field("MEMORY_TEMP", 54, UINT)
        | field("PCIE_REPLAY_COUNTER", 9, UINT)
        | {"UtilizationRates": (100, 45), "CurrentClocksEventReasons": 0},
    ),
    "H200": Profile(
        "590.48.01",
        13010,
        card("NVIDIA H200", "HOPPER", (9, 0), (143771, 614, 0), 28, 77.71, 700, (5, 5, 16, 16))
        | HOPPER
        | margin(59, -2, -8),
    ),
    "B200": Profile(
        "595.112.07",
        13020,
        card("NVIDIA B200", "BLACKWELL", (10, 0), (183359, 735, 0), 37, 195.28, 1000, (5, 5, 16, 16))
        | HGX
        | nvlinks(18, 53125, BLACKWELL_COUNTERS)
        | clocks((120, 120, 3996, 600), (1965, 1965, 3996, 1965))
        | margin(51, -3, -5)
        | field("MEMORY_TEMP", 38, UINT)
        | field("PERF_POLICY_POWER", 6564 * 10**9),
    ),
    # These two follow the mock profiles of NVIDIA/k8s-test-infra, with a later driver, and GB300 with its real compute
    # capability where the mock has 10.0. The domain and the number of C2C links are made up.
    "GB200": Profile(
        "580.173.02",
        13000,
        card("NVIDIA GB200 NVL", "BLACKWELL", (10, 0), (196608, 1024, 0), 36, 145.0, 1000, (6, 6, 16, 16))
        | GRACE_BLACKWELL
        | clocks((345, 345, 2500, 1200), (2100, 2100, 2500, 2100))
        | field("MEMORY_TEMP", 34, UINT)
        | {"VbiosVersion": "96.00.9E.00.01", "BoardPartNumber": "699-2G530-0200-000"},
    ),
    "GB300": Profile(
        "580.173.02",
        13000,
        card("NVIDIA GB300 NVL", "BLACKWELL", (10, 3), (294912, 1536, 0), 38, 175.0, 1400, (6, 6, 16, 16))
        | GRACE_BLACKWELL
        | clocks((345, 345, 2625, 1200), (2200, 2200, 2625, 2200))
        | field("MEMORY_TEMP", 36, UINT)
        | {"VbiosVersion": "97.00.41.00.01", "BoardPartNumber": "699-2G530-0300-000"},
    ),
    "GB10": Profile(
        "580.173.02",
        13000,
        card("NVIDIA GB10", "BLACKWELL", (12, 1), None, 36, 3.86, None, (1, 1, 1, 16))
        | clocks((208, 208, None, 598), (3003, 3003, None, 3003))
        | {"MarginTemperature": 60, "CurrentClocksEventReasons": 0x4, "Serial": "!3"},
    ),
    "A100": Profile(
        "535.54.03",
        12020,
        card("NVIDIA A100-SXM4-80GB", "AMPERE", (8, 0), (81920, 869, 0), 27, 67.03, 500, (4, 4, 16, 16))
        | CLEAN_ECC
        | MIG_OFF
        | nvlinks(12, 25000, HOPPER_COUNTERS)
        | LINK_ERROR_TOTALS
        | {"RemappedRows": (0, 0, 0, 0), "TemperatureThreshold/0": 92, "TemperatureThreshold/1": 89, "GpmSupport": 0},
    ),
    # This one follows no capture. Its six links and its generation are what the tests need of it.
    "V100": Profile(
        "535.54.03",
        12020,
        card("Tesla V100-SXM2-32GB", "VOLTA", (7, 0), (32768, 267, 0), 35, 43.0, 300, (3, 3, 16, 16))
        | {"EccMode": (1, 1)}
        | {f"TotalEccErrors/{severity}/{period}": 0 for severity in (0, 1) for period in (0, 1)}
        | nvlinks(6, 25781, HOPPER_COUNTERS),
    ),
    "L40S": Profile(
        "595.80",
        13020,
        card("NVIDIA L40S", "ADA", (8, 9), (46068, 609, 0), 54, 110.23, 350, (4, 4, 16, 16))
        | CLEAN_ECC
        | NO_REMAPS
        | margin(34, -2, -5),
    ),
    "T4": Profile(
        "515.105.01",
        11070,
        card("Tesla T4", "TURING", (7, 5), (15360, 388, 0), 40, 26.78, 70, (3, 3, 8, 16))
        | CLEAN_ECC
        | field("RETIRED_SBE", 0, UINT)
        | field("RETIRED_DBE", 0, UINT)
        | field("RETIRED_PENDING", 0, UINT)
        | {"TemperatureThreshold/1": 93},
    ),
    "A10G": Profile(
        "515.105.01",
        11070,
        card("NVIDIA A10G", "AMPERE", (8, 6), (23028, 435, 0), 17, 25.58, 300, (1, 4, 8, 16))
        | CLEAN_ECC
        | {"RemappedRows": (0, 0, 0, 0)},
    ),
    "RTX4080": Profile(
        "595.71.05",
        13020,
        card("NVIDIA GeForce RTX 4080 SUPER", "ADA", (8, 9), (16376, 434, 0), 43, 26.2, 320, (1, 4, 16, 16))
        | {"FanSpeed": 0, "TemperatureThreshold/1": 96, "Serial": "!3"},
    ),
}
