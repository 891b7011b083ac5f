"""Remembers each GPU from one reading to the next: which card it is, what it has shown, and when it was reset."""

from collections.abc import Callable

from msgspec.structs import replace

from exporter.base.clock import Moment
from exporter.base.records import Failure
from exporter.config import Config
from exporter.core.gpu import Gpu
from exporter.core.snapshot import BusDevice, GpuStatus, Snapshot
from exporter.gpus.vendors import VENDORS
from exporter.health.debounce import spacing_seconds
from exporter.health.findings import Findings
from exporter.health.rule import EventRule
from exporter.health.rules import RULES
from exporter.health.rules.links import links_up
from exporter.health.state import Entry, RememberedGpu, State
from exporter.health.trends import Trend

OFF_THE_BUS = Failure("lost", "it is no longer on the PCI bus")


class Baseline:
    """Keeps what is known of each GPU, by address, and the findings.

    `on_forget` is called with the address of each card that is replaced, removed or excluded.
    """

    def __init__(self, state: State, on_forget: Callable[[str], None]) -> None:
        self.gpus = dict(state.gpus)
        self.excluded = dict(state.excluded_gpus)
        self.trends: dict[str, Trend] = {}
        self.findings = Findings(state, self.gpus)
        self._on_forget = on_forget

    def identify(self, gpu: GpuStatus, snapshot: Snapshot, now: Moment) -> GpuStatus:
        """Records which card this is and whether it has its driver, and returns its status as the rules see it."""
        address = gpu.address
        if gpu.late_reading:
            gpu = replace(gpu, reading=gpu.late_reading, failure=None)
        if address not in self.gpus:
            self.gpus[address] = self.excluded.pop(address, RememberedGpu(gpu.vendor, gpu.identity))
        if gpu.reading and gpu.identity.uuid and self.gpus[address].identity.uuid not in ("", gpu.identity.uuid):
            self._replace_card(gpu, now)
        if snapshot.bus is not None:
            before, device = self.gpus[address], snapshot.bus.get(address)
            after = _after_bus_scan(before, device, was_read=gpu.reading is not None, now=now.boot_seconds)
            self.gpus[address] = after
            if before.unbound_at_boot_seconds is not None and after.unbound_at_boot_seconds is None:
                self.apply_reset(address, before.unbound_at_boot_seconds, now)
            if after.was_on_bus and device is None and gpu.reading:
                # NVML can go on answering for it, with nothing but "unsupported".
                return replace(gpu, reading=None, failure=OFF_THE_BUS)
        if gpu.reading and gpu.reading.is_empty:
            return replace(gpu, reading=None, failure=Failure("unsupported"))
        return gpu

    def _replace_card(self, new: GpuStatus, now: Moment) -> None:
        """Forgets the card that was in this slot, and ends its findings.

        If the old card was last read before this boot, the faults logged in this boot stay open for the new card.
        """
        was_read_in_this_boot = bool(self.gpus[new.address].read_at_boot_seconds)
        for finding in self.findings.of(new.address):
            was_logged = isinstance(RULES[finding.name], EventRule) and finding.tracking.last_seen_boot_seconds
            if was_logged and not was_read_in_this_boot:
                self.findings.store(replace(finding, serial=new.identity.serial), now)
            else:
                self.findings.end(finding, "removal", now)
        if was_read_in_this_boot:
            self.forget(new.address)
        self.gpus[new.address] = RememberedGpu(new.vendor, new.identity)

    def exclude(self, address: str, snapshot: Snapshot, now: Moment) -> None:
        """Hides the findings of a GPU that is no longer expected, until it is expected again."""
        for finding in self.findings.of(address):
            self.findings.suspend(finding, "removal", now)
        gpu = self.gpus[address]
        if device := (snapshot.bus or {}).get(address):
            gpu = _after_bus_scan(gpu, device, was_read=False, now=now.boot_seconds)
        self.excluded[address] = gpu
        self.forget(address)

    def apply_reset(self, address: str, began_at: float, now: Moment) -> None:
        """Records that a GPU was reset, and clears its conditions. LoggedFaults then clears its event findings."""
        gpu = self.gpus[address]
        if began_at <= gpu.reset_at_boot_seconds:
            return
        self.gpus[address] = replace(gpu, reset_at_boot_seconds=began_at)
        self.trends.pop(address, None)
        self.findings.drains.record_possible_reset()
        earlier = [own for own in self.findings.of(address) if own.tracking.last_seen_boot_seconds <= began_at]
        # The history leaves out the driver's load at boot, and a second report of the same reset.
        uses = [gpu.read_at_boot_seconds, *(finding.tracking.last_seen_boot_seconds for finding in earlier)]
        if any(max(gpu.reset_at_boot_seconds, 0) < used_at <= began_at for used_at in uses):
            card = gpu.identity
            self.findings.record(Entry("reset", now.wall_seconds_at(began_at), address, card.serial, card.uuid))
        for finding in earlier:
            rule = RULES[finding.name]
            ends_ack = finding.acknowledged and not VENDORS[gpu.vendor].error_counts_survive_reset
            if isinstance(rule, EventRule) or rule.path_part:
                continue
            if rule.ends_with_reset or ends_ack:
                self.findings.end(finding, "reset", now)
            else:
                self.findings.store(replace(finding, tracking=replace(finding.tracking, was_reset=True)), now)

    def record_reading(self, gpu: GpuStatus, config: Config, now: Moment) -> None:
        """Updates the GPU's remembered values and counter trends from a reading."""
        if gpu.reading is None or gpu.reading.suspended:
            return
        self.gpus[gpu.address] = _after_reading(self.gpus[gpu.address], gpu.reading, now.boot_seconds)
        trend = self.trends.get(gpu.address, Trend())
        if trend.is_due(now.boot_seconds, spacing_seconds(config)):
            self.trends[gpu.address] = trend.after_reading(gpu.reading, now.boot_seconds, config.health.window)

    def forget(self, address: str) -> None:
        self.gpus.pop(address, None)
        self.trends.pop(address, None)
        self._on_forget(address)


def _after_bus_scan(known: RememberedGpu, device: BusDevice | None, *, was_read: bool, now: float) -> RememberedGpu:
    """Records whether the GPU is on the PCI bus and has its driver. `device` is None if the scan did not find it."""
    if (device is not None and not known.was_on_bus) or (known.was_on_bus is None and was_read):
        known = replace(known, was_on_bus=device is not None)
    has_driver = device is not None and device.kernel_driver == VENDORS[known.vendor].kernel_driver
    if has_driver == (known.unbound_at_boot_seconds is None):
        return known
    return replace(known, unbound_at_boot_seconds=None if has_driver else now)


def _after_reading(known: RememberedGpu, reading: Gpu, now: float) -> RememberedGpu:
    """Returns the remembered GPU, updated from a good reading. `now` is on the boot clock."""
    return replace(
        known,
        identity=reading.identity if "identity" not in reading.gaps or not known.identity.uuid else known.identity,
        most_links_up=max(known.most_links_up, links_up(reading)),
        most_pcie_lanes=max(known.most_pcie_lanes, reading.pcie_width_lanes or 0),
        link_peers=known.link_peers | {link.port: link.peer for link in reading.links if link.peer},
        mig_enabled=known.mig_enabled if reading.mig_enabled is None else reading.mig_enabled,
        persistence_mode=known.persistence_mode if reading.persistence_mode is None else reading.persistence_mode,
        fatal_errors=known.fatal_errors if reading.fatal_errors is None else reading.fatal_errors,
        read_at_boot_seconds=now,
    )


def after_reboot(known: RememberedGpu) -> RememberedGpu:
    """Returns the remembered GPU with only the facts that are still true after a reboot."""
    return RememberedGpu(
        known.vendor,
        known.identity,
        most_pcie_lanes=known.most_pcie_lanes,
        link_peers=known.link_peers,
        was_on_bus=known.was_on_bus,
    )
