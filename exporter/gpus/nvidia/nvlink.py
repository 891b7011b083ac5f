"""NVLink state, traffic and errors, from a batch of fields."""

from functools import lru_cache
from itertools import product
from typing import NamedTuple

from exporter.base import units
from exporter.base.records import SourceError
from exporter.core.gpu import Link
from exporter.gpus.nvidia.nvml import Fields, Requests, call, pci_address
from exporter.gpus.source import Parts, first_supported

LINK_COUNT_FIELD = 91
LINK_SPEED_FIELD = 90  # MB/s, where all links share one speed
OWN_SPEED_FIELD = 164
STATE_FIELD = 165
UP_STATES = (1, 2)  # active, and asleep. 0 is inactive, and 3 is trained but can carry no traffic
REMOTE_IS_GPU = 0
FIRST_WITH_NVLINK_5 = (10, 0)  # a compute capability


class Generation(NamedTuple):
    """Lists the NVML fields of one generation of NVLink. Traffic fields are (id, bytes in its unit), best first."""

    receive: tuple[tuple[int, int], ...]
    transmit: tuple[tuple[int, int], ...]
    errors: dict[str, int]


UP_TO_HOPPER = Generation(((139, 1024),), ((138, 1024),), {"replay": 161, "recovery": 162, "crc": 163})
BLACKWELL = Generation(
    ((204, 1), (139, 1024)),
    ((202, 1), (138, 1024)),
    {"recovery": 213, "failed_recovery": 214, "receive": 208, "integrity": 211, "effective": 219, "symbol": 221},
)


class NvLinks:
    """Reads every NVLink of one GPU, and records the peer of each port in `peers`.

    `requests` lists the fields that the next reading will need, so that the GPU's own batch can include them.
    """

    def __init__(self, handle: object, peers: dict[int, str]) -> None:
        self._handle = handle
        self._peers = peers
        self.requests: Requests = ()

    def read(self, parts: Parts, gpu_fields: Fields, compute_capability: tuple[int, int] | None) -> tuple[Link, ...]:
        self.requests = ()
        ports = range(parts.one("links", lambda: int(units.within(gpu_fields.get(LINK_COUNT_FIELD), 0, 64))) or 0)
        if not ports:
            return ()
        if not compute_capability:
            # Without a recorded gap, the health rules would treat the absent links as lost.
            parts.gaps["links"] = parts.gaps["compute_capability"]
            return ()
        has_nvlink_5 = compute_capability >= FIRST_WITH_NVLINK_5
        generation = BLACKWELL if has_nvlink_5 else UP_TO_HOPPER
        requests = _requests_for(ports, has_nvlink_5=has_nvlink_5)
        is_in_gpu_batch = gpu_fields.has(requests)
        fields = gpu_fields if is_in_gpu_batch else Fields(self._handle, requests)
        # On a GB200, ECC totals have no value in a batch with these counters (NVIDIA/DCGM, issue 265). And if the
        # links' batch has failed alone, merging it would make the GPU's own fields fail too.
        if not has_nvlink_5 and (is_in_gpu_batch or fields.has(requests)):
            self.requests = requests

        def state(port: int) -> int:
            return units.count(
                first_supported(
                    lambda: fields.get(STATE_FIELD, port), lambda: call("nvmlDeviceGetNvLinkState", self._handle, port)
                )
            )

        def speed(port: int) -> int:
            return units.count(
                first_supported(lambda: fields.get(OWN_SPEED_FIELD, port), lambda: gpu_fields.get(LINK_SPEED_FIELD))
            )

        def traffic(choices: tuple[tuple[int, int], ...]) -> dict[int, int]:
            field, unit = choices[0]
            in_bytes = {port: count * unit for port, count in fields.counts(field, ports).items()}
            return in_bytes or parts.each("link_traffic", ports, lambda port: _bytes(fields, choices, port))

        # Each value is read for all ports at once, and port by port only if some port lacks it.
        raw_states = fields.counts(STATE_FIELD, ports) or parts.each("link_state", ports, state)
        states = parts.each("link_state", raw_states, _is_up)
        up_ports = [port for port in ports if states.get(port)]
        speeds = fields.counts(OWN_SPEED_FIELD, ports) if len(up_ports) == len(ports) else {}
        capacities = parts.each("link_capacity", speeds or parts.each("link_capacity", up_ports, speed), _capacity)
        received, transmitted = traffic(generation.receive), traffic(generation.transmit)
        errors = _errors_by_port(parts, fields, generation, ports)
        # An unknown peer is no gap, and is asked for again at the next reading. A known one is remembered, so that both
        # ends can still be named once the link is down.
        if new_ports := [port for port in up_ports if port not in self._peers]:
            self._peers |= Parts().each("peer", new_ports, self._ask_peer)
        links = []
        for port in ports:
            if port in states or port in received:
                link = Link(
                    "nvlink",
                    port,
                    peer=self._peers.get(port, ""),
                    up=states.get(port),
                    capacity_bytes_per_second=capacities.get(port),
                    receive_bytes_total=received.get(port),
                    transmit_bytes_total=transmitted.get(port),
                    errors_total=errors[port],
                )
                links.append(link)
        return tuple(links)

    def _ask_peer(self, port: int) -> str:
        """Returns the address of the GPU at the far end, or an empty string for a switch."""

        def remote_address() -> str:
            remote = call("nvmlDeviceGetNvLinkRemotePciInfo", self._handle, port)
            return pci_address(remote) if remote.device < 32 else ""

        def by_type() -> str:
            is_gpu = call("nvmlDeviceGetNvLinkRemoteDeviceType", self._handle, port) == REMOTE_IS_GPU
            return remote_address() if is_gpu else ""

        def by_address() -> str:
            """Returns the peer's address where the driver gives no device type. It is a GPU if NVML has its handle."""
            address = remote_address()
            try:
                call("nvmlDeviceGetHandleByPciBusId", address)
            except SourceError as error:
                if error.failure.reason == "not_found":
                    return ""
                # A failure of the peer must not count as a failure of this GPU.
                raise SourceError("error", error.failure.detail) from None
            return address

        return first_supported(by_type, by_address)


@lru_cache(maxsize=8)
def _requests_for(ports: range, *, has_nvlink_5: bool) -> Requests:
    generation = BLACKWELL if has_nvlink_5 else UP_TO_HOPPER
    traffic_ids = [field for field, _ in generation.receive + generation.transmit]
    return tuple(product([STATE_FIELD, OWN_SPEED_FIELD, *traffic_ids, *generation.errors.values()], ports))


@lru_cache(maxsize=4)
def _is_up(state: int) -> bool:
    return units.within(state, 0, 3) in UP_STATES


@lru_cache(maxsize=4)
def _capacity(megabytes_per_second: int) -> float:
    return units.within(megabytes_per_second, 1, 1e6) * 1e6


def _errors_by_port(parts: Parts, fields: Fields, generation: Generation, ports: range) -> list[dict[str, int]]:
    def counts_of(field: int) -> dict[int, int] | None:
        counts = fields.counts(field, ports)
        return counts or parts.each("link_errors", ports, lambda port: units.count(fields.get(field, port))) or None

    by_port: list[dict[str, int]] = [{} for _ in ports]
    for error, counts in parts.each("link_errors", generation.errors, counts_of).items():
        for port, count in (counts or {}).items():
            by_port[port][error] = count
    return by_port


def _bytes(fields: Fields, choices: tuple[tuple[int, int], ...], port: int) -> int:
    (field, unit), *others = choices
    try:
        return units.count(fields.get(field, port)) * unit
    except SourceError as error:
        if others and error.failure.reason == "unsupported":
            return _bytes(fields, tuple(others), port)
        raise
