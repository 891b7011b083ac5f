"""Reads one RDMA port, and gives every driver's counters the same names.

On mlx5, `state`, `rate` and each file of `counters/` cost a firmware command, so only a few are read. The kernel
fetches all of `hw_counters/` at once. A driver is known by the files that it has, since sites rename devices.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from exporter.base import units
from exporter.base.records import Failure, SourceError
from exporter.base.sysfs import names_in, read_attribute, read_int
from exporter.data_path.readings import LINK_DOWNED, SWITCHED_OFF, RdmaPort
from exporter.data_path.source.requests import PortRequest

RECEIVE, TRANSMIT = "receive_bytes", "transmit_bytes"
# The files of `counters/`, with their widths (Linux, drivers/infiniband/core/sysfs.c). Each stops at all ones.
STANDARD_ERRORS = {
    "symbol": ("symbol_error", 16),
    "receive": ("port_rcv_errors", 16),
    "link_recovery": ("link_error_recovery", 8),
    "link_integrity": ("local_link_integrity_errors", 4),
    LINK_DOWNED: ("link_downed", 8),
    "transmit_discard": ("port_xmit_discards", 16),
}
# These count 4-byte words. They have 32 bits on old cards and 64 on the rest, and nothing says which.
STANDARD_TRAFFIC = {RECEIVE: "port_rcv_data", TRANSMIT: "port_xmit_data"}
WORD_BYTES = 4
# The files of `hw_counters/`. Those of one choice are added up.
DRIVER_TRAFFIC = (
    {RECEIVE: ("rx_bytes",), TRANSMIT: ("tx_bytes",)},  # bnxt_re and efa
    {RECEIVE: ("rx_rdma_ucast_bytes",), TRANSMIT: ("tx_rdma_ucast_bytes",)},  # ionic
    {RECEIVE: ("ip4InOctets", "ip6InOctets"), TRANSMIT: ("ip4OutOctets", "ip6OutOctets")},  # irdma
)
# The first file that the port has is used.
DRIVER_ERRORS = {
    "ack_timeout": ("local_ack_timeout_err", "to_retransmits", "retrans_timeout_events", "tx_rdma_ack_timeout"),
    "sequence": ("packet_seq_err", "seq_err_naks_rcvd", "req_rx_pkt_seq_err"),
    "retries_exceeded": ("req_transport_retries_exceeded", "max_retry_exceeded"),
    "receiver_not_ready": ("rnr_nak_retry_err", "rnr_naks_rcvd"),
    "retransmit": ("tx_rdma_retx_pkts", "RetransSegs"),
    "unresponsive_peer": ("unresponsive_remote_events",),
    "receive_discard": ("rx_drops",),
    "protocol": ("rx_roce_errors", "InProtoErrors"),
    "crc": ("CRC_errors",),
}
LINK_LAYERS = {"InfiniBand": "infiniband", "Ethernet": "ethernet"}
STATES = {b"1": "down", b"2": "init", b"3": "armed", b"4": "active", b"5": "active_defer"}
PHYSICAL_STATES = {b"1": "sleep", b"2": "polling", b"3": "disabled", b"4": "training", b"6": "recovering"}
RATE = re.compile(rb"(\d{1,5}(?:\.\d+)?) Gb/sec")
IFF_UP = 0x1
# How long a counter is left alone after its first refusal in a row, its second, and so on.
RETRY_DELAYS_SECONDS = (0, 15, 300, 900)


class Counter(NamedTuple):
    """One count of a port: the files that add up to it, their unit, and the value at which they stop, if they do."""

    name: str
    paths: tuple[str, ...]
    stops_at: int | None = None
    unit: int = 1


class Constants(NamedTuple):
    """The properties of a port that are cached from one scan of the topology to the next."""

    scan: int
    link_layer: str
    counters: list[Counter]
    hides_counters: bool
    gaps: dict[str, Failure]


class Refusal(NamedTuple):
    """The card's latest refusal to give a counter."""

    failure: Failure
    times_in_a_row: int
    retry_at_seconds: float


class PortReader:
    """Reads one port, and remembers which counters its card has refused to give."""

    def __init__(self) -> None:
        self._constants: Constants | None = None
        self._refusals: dict[str, Refusal] = {}  # by the counter's name

    def read(self, request: PortRequest, now_seconds: float) -> RdmaPort:
        folder = f"{request.device_folder}/ports/{request.port}"
        constants = self._constants
        if constants is None or constants.scan != request.scan or "link_layer" in constants.gaps:
            constants = self._constants = _read_constants(request, folder)
        gaps = dict(constants.gaps)
        state, capacity = "", None
        try:
            state = _read_state(folder)
            if state != "active" and constants.link_layer == "ethernet" and _is_switched_off(request):
                state = SWITCHED_OFF
            # The rate of a port that is down is a placeholder.
            capacity = _read_capacity(folder) if state == "active" else None
        except SourceError as error:
            gaps["capacity" if state else "state"] = error.failure
        counts, saturated = {}, {}
        for counter in constants.counters:
            value = self._read_counter(counter, now_seconds)
            if isinstance(value, Failure):
                gaps[counter.name] = value
            elif value == counter.stops_at:
                saturated[counter.name] = value
                gaps[counter.name] = Failure("saturated", f"{counter.paths[0]} has stopped at {value}")
            else:
                counts[counter.name] = value * counter.unit
        received, transmitted = counts.pop(RECEIVE, None), counts.pop(TRANSMIT, None)
        return RdmaPort(
            request.device,
            request.port,
            request.address,
            constants.link_layer,
            request.gpu,
            request.is_beside_gpu,
            up=state == "active" if state else None,
            state="" if state == "active" else state,
            capacity_bytes_per_second=capacity,
            receive_bytes_total=received,
            transmit_bytes_total=transmitted,
            errors_total=counts,
            saturated_errors={name: value for name, value in saturated.items() if name in STANDARD_ERRORS},
            hides_counters=constants.hides_counters,
            gaps=gaps,
        )

    def _read_counter(self, counter: Counter, now_seconds: float) -> int | Failure:
        """Returns the counter's value, or why there is none. One that the card keeps refusing is seldom asked for.

        mlx5 logs a kernel line for each command that its firmware refuses, and those can push Xids out of the log.
        """
        refusal = self._refusals.get(counter.name)
        if refusal and now_seconds < refusal.retry_at_seconds:
            return refusal.failure
        self._refusals.pop(counter.name, None)
        try:
            return sum(map(_read_count, counter.paths))
        except SourceError as error:
            if error.failure.reason == "error" and error.failure.origin == "target":
                earlier = refusal.times_in_a_row if refusal else 0
                delay = RETRY_DELAYS_SECONDS[min(earlier, len(RETRY_DELAYS_SECONDS) - 1)]
                self._refusals[counter.name] = Refusal(error.failure, earlier + 1, now_seconds + delay)
            return error.failure


def _read_constants(request: PortRequest, folder: str) -> Constants:
    gaps: dict[str, Failure] = {}
    link_layer = ""
    try:
        link_layer = LINK_LAYERS.get(read_attribute(f"{folder}/link_layer").decode(errors="replace").strip(), "")
    except SourceError as error:
        gaps["link_layer"] = error.failure
    files = set(names_in(f"{folder}/hw_counters"))
    traffic = list(_driver_traffic(f"{folder}/hw_counters", files))
    errors = list(_driver_errors(f"{folder}/hw_counters", files))
    # Newer bnxt_re has `counters/` as well, which repeats its own counters in fewer bits.
    standard = [] if traffic or not names_in(f"{folder}/counters") else list(_standard_counters(f"{folder}/counters"))
    if not standard:
        gaps["wire_errors"] = Failure("unsupported")
    if not errors:
        gaps["transport_errors"] = Failure("unsupported")
    if not (standard or traffic):
        gaps[RECEIVE] = gaps[TRANSMIT] = Failure("unsupported")
    if not standard and link_layer == "ethernet" and len(interfaces := _interfaces(request)) == 1:
        errors.append(Counter(LINK_DOWNED, (f"{interfaces[0]}/carrier_down_count",)))
    entries = set(names_in(folder))
    hides_counters = bool(entries) and entries.isdisjoint({"counters", "hw_counters"})
    return Constants(request.scan, link_layer, standard + traffic + errors, hides_counters, gaps)


def _interfaces(request: PortRequest) -> list[str]:
    folder = f"{request.device_folder}/device/net"
    return [f"{folder}/{name}" for name in names_in(folder)]


def _is_switched_off(request: PortRequest) -> bool:
    try:
        flags = [read_int(f"{interface}/flags") for interface in _interfaces(request)]
    except SourceError:
        return False
    return bool(flags) and not any(value & IFF_UP for value in flags)


def _standard_counters(folder: str) -> Iterator[Counter]:
    for name, file in STANDARD_TRAFFIC.items():
        yield Counter(name, (f"{folder}/{file}",), stops_at=2**32 - 1, unit=WORD_BYTES)
    for name, (file, bits) in STANDARD_ERRORS.items():
        yield Counter(name, (f"{folder}/{file}",), stops_at=2**bits - 1)


def _driver_traffic(folder: str, files: set[str]) -> Iterator[Counter]:
    choice = next((choice for choice in DRIVER_TRAFFIC if files & {*choice[RECEIVE], *choice[TRANSMIT]}), {})
    for name, parts in choice.items():
        yield Counter(name, tuple(f"{folder}/{file}" for file in parts))


def _driver_errors(folder: str, files: set[str]) -> Iterator[Counter]:
    for name, choices in DRIVER_ERRORS.items():
        if file := next((file for file in choices if file in files), None):
            yield Counter(name, (f"{folder}/{file}",))


def _read_count(path: str) -> int:
    text = read_attribute(path).strip()
    # ionic gives 64 ones for a value that it cannot decode.
    if text.isdigit() and len(text) <= 20 and (value := int(text)) <= units.LARGEST_COUNT:
        return value
    # Older kernels say this where newer ones give EINVAL.
    if text == b"N/A (no PMA)":
        raise SourceError("error", f"{path}: the card did not give it")
    raise _garbage(path, text)


def _read_state(folder: str) -> str:
    text = read_attribute(f"{folder}/state")
    if (state := STATES.get(text.partition(b":")[0])) is None:
        raise _garbage(f"{folder}/state", text)
    if state == "down":
        with suppress(SourceError):
            return PHYSICAL_STATES.get(read_attribute(f"{folder}/phys_state").partition(b":")[0], state)
    return state


def _read_capacity(folder: str) -> float:
    text = read_attribute(f"{folder}/rate")
    if (rate := RATE.match(text)) and float(rate[1]):
        return float(rate[1]) * 1e9 / 8
    raise _garbage(f"{folder}/rate", text)


def _garbage(path: str, text: bytes) -> SourceError:
    return SourceError("garbage", f"{path} holds {text.strip()[:40].decode(errors='replace')!r}")
