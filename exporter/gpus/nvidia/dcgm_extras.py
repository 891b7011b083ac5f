"""Reads the values that only dcgm-exporter's metric names need. They are not read unless those names are served."""

from collections.abc import Callable

from msgspec.structs import replace

from exporter.base import units
from exporter.core.gpu import Gpu, Link
from exporter.gpus.nvidia.nvml import Fields, call
from exporter.gpus.nvidia.reliability import RETIRED_PAGE_FIELDS
from exporter.gpus.source import Parts, first_supported

POLICY_FIELDS = {"thermal": 75, "low_utilization": 78}  # nanoseconds
POWER_SETTING_FIELDS = {"minimum": 187, "maximum": 188, "default": 189, "requested": 192}  # milliwatts
LINK_ERROR_FIELDS = {"crc_flit": 38, "crc_data": 45, "replay": 52, "recovery": 59}
FIELDS = (*POLICY_FIELDS.values(), *POWER_SETTING_FIELDS.values(), *LINK_ERROR_FIELDS.values())
UNKNOWN_PERFORMANCE_STATE = 32
SHORTEST_INTERVAL_SECONDS = 0.1
FASTEST_LINK_BYTES_PER_SECOND = 1e12


class DcgmExtras:
    """Adds dcgm-exporter's extra values to one GPU's reading. Only the performance state needs a call of its own."""

    def __init__(self, handle: object, clock: Callable[[], float]) -> None:
        self._handle = handle
        self._link_rates = LinkRates(clock)

    def add_to(self, gpu: Gpu, parts: Parts, fields: Fields) -> Gpu:
        def count(field: int) -> int:
            return units.count(fields.get(field))

        return replace(
            gpu,
            performance_state=parts.one("dcgm_performance_state", self._performance_state),
            power_setting_watts=parts.each(
                "dcgm_power_settings", list(POWER_SETTING_FIELDS), lambda name: self._power_setting(fields, name)
            ),
            policy_seconds_total=parts.each("dcgm_throttle_time", POLICY_FIELDS, lambda field: count(field) / 1e9),
            # The reading already has these fields' gap.
            retired_pages=Parts().each("bad_pages", RETIRED_PAGE_FIELDS, count),
            nvlink_errors_total=_link_errors(gpu.links, parts, count),
            nvlink_port_bytes_per_second=self._link_rates.update(gpu.links),
        )

    def _performance_state(self) -> int | None:
        state: int = call("nvmlDeviceGetPerformanceState", self._handle)
        return None if state == UNKNOWN_PERFORMANCE_STATE else units.within(state, 0, 15)

    def _power_setting(self, fields: Fields, name: str) -> float:
        reads = [lambda: fields.get(POWER_SETTING_FIELDS[name])]
        if name == "requested":
            reads.append(lambda: call("nvmlDeviceGetPowerManagementLimit", self._handle))
        return units.watts(first_supported(*reads) / 1000)


def _link_errors(links: tuple[Link, ...], parts: Parts, count: Callable[[int], int]) -> dict[str, int]:
    """Returns the GPU's NVLink error totals, by kind.

    DCGM reads NVML's totals, which on Hopper stay 0 while each link's counts rise. So a total of 0 is replaced by the
    sum over the links.
    """
    # Blackwell counts other errors, which DCGM gives under other names.
    counting = [link.errors_total for link in links if link.errors_total.keys() >= {"replay", "recovery", "crc"}]
    if not counting or "link_errors" in parts.gaps:
        return {}
    totals = parts.each("dcgm_link_errors", LINK_ERROR_FIELDS, count)
    for error in ("replay", "recovery"):
        totals[error] = totals.get(error) or sum(errors[error] for errors in counting)
    # Hopper's links have one CRC count, which nvidia-smi gives as flit errors.
    if not (totals.get("crc_flit") or totals.get("crc_data")):
        totals["crc_flit"] = sum(errors["crc"] for errors in counting)
    return totals


class LinkRates:
    """Works out each link's traffic since the previous reading, in both directions together."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._counted_at: float | None = None
        self._bytes: dict[int, int] = {}

    def update(self, links: tuple[Link, ...]) -> dict[int, float]:
        """Returns each port's bytes per second. If any port has no rate it returns none, since they are summed."""
        now, then, before = self._clock(), self._counted_at, self._bytes
        if then is not None and now - then < SHORTEST_INTERVAL_SECONDS:
            return {}
        self._counted_at = now
        self._bytes = {
            link.port: link.receive_bytes_total + link.transmit_bytes_total
            for link in links
            if link.receive_bytes_total is not None and link.transmit_bytes_total is not None
        }
        lacks_a_link = any(link.up and link.port not in self._bytes for link in links)
        if then is None or lacks_a_link or before.keys() != self._bytes.keys():
            return {}
        rates = {port: (total - before[port]) / (now - then) for port, total in self._bytes.items()}
        # A counter falls at a reset, and jumps after an invalid reading.
        return rates if all(0 <= rate <= FASTEST_LINK_BYTES_PER_SECOND for rate in rates.values()) else {}
