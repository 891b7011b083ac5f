"""One card's changing values, from the files of the amdgpu driver.

Two files are never read: `xgmi_error`, which a read clears, and `pcie_bw`, which sleeps for a second.
"""

import re
from collections import Counter
from functools import lru_cache

from exporter.base.records import SourceError
from exporter.base.sysfs import ReadError, names_in, optional_text, read_attribute, read_bytes, read_int, read_text
from exporter.gpus.amd.table import Table, parse_table
from exporter.gpus.source import first_supported

HWMON_SENSORS = {"core": "temp1", "hotspot": "temp2", "memory": "temp3"}
HWMON_LIMITS = {"slowdown": "crit", "shutdown": "emergency"}
BUSY_FILES = {"compute": "gpu_busy_percent", "memory": "mem_busy_percent"}
SEVERITIES = {"ce": "corrected", "ue": "uncorrected", "de": "deferred"}
PAGE_STATES = {"R": "retired", "P": "pending", "F": "failed"}
FATAL_ERRORS = re.compile(r"(?m)^Fatal Error: count:(\d{1,18}),")


class CardFiles:
    """Reads one card's values from sysfs. Each method raises SourceError if its file cannot be read."""

    def __init__(self, device: str) -> None:
        self.device = device
        self._hwmon_name = ""

    @property
    def _hwmon(self) -> str:
        self._hwmon_name = self._hwmon_name or next(iter(names_in(f"{self.device}/hwmon")), "")
        return f"{self.device}/hwmon/{self._hwmon_name}"

    def table(self) -> Table:
        """Returns the metrics table. Raises ReadError if the driver fails to give it."""
        return parse_table(read_bytes(f"{self.device}/gpu_metrics"))

    def sensors_are_silent(self) -> bool:
        """Returns True if the card has temperature sensors and the driver fails to read every one of them."""
        silent = False
        for sensor in HWMON_SENSORS:
            try:
                self.temperature_celsius(sensor)
            except ReadError:
                silent = True
            except SourceError:
                continue
            else:
                return False
        return silent

    def vram_bytes(self, *, is_apu: bool) -> tuple[int, int]:
        """Returns the total and the used bytes."""
        return read_int(f"{self.device}/mem_info_vram_total"), read_int(f"{self.device}/mem_info_vram_used")

    def busy_percent(self, engine: str) -> int:
        return read_int(f"{self.device}/{BUSY_FILES[engine]}")

    def temperature_celsius(self, sensor: str) -> float:
        return read_int(f"{self._hwmon}/{HWMON_SENSORS[sensor]}_input") / 1000

    def temperature_limit_celsius(self, sensor: str, limit: str) -> float:
        return read_int(f"{self._hwmon}/{HWMON_SENSORS[sensor]}_{HWMON_LIMITS[limit]}") / 1000

    def power_watts(self) -> float:
        microwatts = first_supported(
            lambda: read_int(f"{self._hwmon}/power1_input"), lambda: read_int(f"{self._hwmon}/power1_average")
        )
        return microwatts / 1e6

    def power_limit_watts(self) -> float:
        return read_int(f"{self._hwmon}/power1_cap") / 1e6

    def fan_percent(self) -> float:
        return read_int(f"{self._hwmon}/pwm1") * 100 / 255

    def pcie_replays(self) -> int:
        return read_int(f"{self.device}/pcie_replay_count")

    def ecc_files(self) -> dict[str, str]:
        """Returns the file for each block that counts errors. Some drivers name them `aca_<block>`."""
        return _ecc_files(tuple(names_in(f"{self.device}/ras")))

    def ecc_counts(self, block: str, file: str) -> dict[str, int]:
        return _ecc_counts(block, read_attribute(f"{self.device}/ras/{file}"))

    def fatal_errors(self) -> int | None:
        match = FATAL_ERRORS.search(optional_text(f"{self.device}/ras/event_state"))
        return int(match[1]) if match else None

    def bad_pages(self) -> Counter[str]:
        lines = read_text(f"{self.device}/ras/gpu_vram_bad_pages").splitlines()
        if any(line[-1:] not in PAGE_STATES for line in lines):
            raise SourceError("garbage", "gpu_vram_bad_pages has a line with no known state")
        return Counter(PAGE_STATES[line[-1]] for line in lines)


# The files are read at every reading. Only the result of parsing them is cached, by their content.
@lru_cache
def _ecc_files(names: tuple[str, ...]) -> dict[str, str]:
    matches = (re.fullmatch(r"aca_(\w+)|(\w+)_err_count", name) for name in names)
    return {match[1] or match[2]: match[0] for match in matches if match}


@lru_cache
def _ecc_counts(block: str, content: bytes) -> dict[str, int]:
    text = content.decode(errors="replace").strip()
    counts = {SEVERITIES[kind]: int(number) for kind, number in re.findall(r"(?m)^([cud]e): (\d{1,20})$", text)}
    if not counts.keys() >= {"corrected", "uncorrected"}:
        # While RAS is unavailable, as during a reset, the file contains a sentence in place of the counts.
        raise SourceError("error", f"the {block} error counts are unavailable: {text[:60]!r}")
    return counts
