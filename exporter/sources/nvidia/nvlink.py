"""NVLink state, traffic and errors, in one batch of fields for each GPU."""

from contextlib import suppress
from itertools import product
from typing import NamedTuple

from exporter.readings.gpu import Link
from exporter.sources import units
from exporter.sources.base import Parts, SourceError, first_supported
from exporter.sources.nvidia.nvml import Fields, call, pci_address

LINK_COUNT_FIELD = 91
LINK_SPEED_FIELD = 90  # MB/s, where all links share one speed
OWN_SPEED_FIELD = 164
STATE_FIELD = 165
INACTIVE = 0  # the other states are active, asleep, and up with traffic disabled
REMOTE_IS_GPU = 0


class Generation(NamedTuple):
    """Traffic fields are (id, bytes in its unit), best first."""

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
    def __init__(self, handle: object) -> None:
        self._handle = handle
        self._peers: dict[int, str] = {}

    def read(self, parts: Parts, gpu_fields: Fields, compute_capability: tuple[int, int] | None) -> tuple[Link, ...]:
        ports = range(parts.one("links", lambda: int(units.within(gpu_fields.get(LINK_COUNT_FIELD), 0, 64))) or 0)
        if not (ports and compute_capability):
            return ()
        generation = BLACKWELL if compute_capability >= (10, 0) else UP_TO_HOPPER
        traffic_ids = [field for field, _ in generation.receive + generation.transmit]
        field_ids = [STATE_FIELD, OWN_SPEED_FIELD, *traffic_ids, *generation.errors.values()]
        fields = Fields(self._handle, tuple(product(field_ids, ports)))

        def up(port: int) -> bool:
            state = first_supported(
                lambda: fields.get(STATE_FIELD, port), lambda: call("nvmlDeviceGetNvLinkState", self._handle, port)
            )
            return bool(units.within(state, 0, 3) != INACTIVE)

        def capacity(port: int) -> float:
            speed = first_supported(lambda: fields.get(OWN_SPEED_FIELD, port), lambda: gpu_fields.get(LINK_SPEED_FIELD))
            return units.within(speed, 1, 1e6) * 1e6

        states = parts.each("link_state", ports, up)
        capacities = parts.each("link_capacity", [port for port in ports if states.get(port)], capacity)
        received = parts.each("link_traffic", ports, lambda port: _bytes(fields, generation.receive, port))
        transmitted = parts.each("link_traffic", ports, lambda port: _bytes(fields, generation.transmit, port))
        errors = parts.each(
            "link_errors",
            {(port, error): (field, port) for port in ports for error, field in generation.errors.items()},
            lambda request: units.count(fields.get(*request)),
        )
        return tuple(
            Link(
                "nvlink",
                port,
                peer=self._peer(port, up=states.get(port, False)),
                up=states.get(port),
                capacity_bytes_per_second=capacities.get(port),
                receive_bytes_total=received.get(port),
                transmit_bytes_total=transmitted.get(port),
                errors_total={error: errors[port, error] for error in generation.errors if (port, error) in errors},
            )
            for port in ports
            if port in states or port in received
        )

    def _peer(self, port: int, *, up: bool) -> str:
        """Remembered, so that both ends can still be named once the link is down. A switch is no peer."""
        if up and port not in self._peers:
            with suppress(SourceError):
                is_gpu = call("nvmlDeviceGetNvLinkRemoteDeviceType", self._handle, port) == REMOTE_IS_GPU
                remote = call("nvmlDeviceGetNvLinkRemotePciInfo", self._handle, port) if is_gpu else None
                self._peers[port] = pci_address(remote) if remote and remote.device < 32 else ""
        return self._peers.get(port, "")


def _bytes(fields: Fields, choices: tuple[tuple[int, int], ...], port: int) -> int:
    (field, unit), *others = choices
    try:
        return units.count(fields.get(field, port)) * unit
    except SourceError as error:
        if others and error.failure.reason == "unsupported":
            return _bytes(fields, tuple(others), port)
        raise
