"""Passes one boot's events to the daemon's tracker, as if a daemon on that machine had read them."""

import math
from collections.abc import Collection

from msgspec.structs import replace

from exporter.base.clock import Moment
from exporter.base.records import Failure
from exporter.config import Config
from exporter.core.gpu import Identity, Vendor
from exporter.core.kernel_event import DRIVER_LOADED
from exporter.core.snapshot import BusDevice, GpuStatus, Snapshot
from exporter.data_path.device_messages import DeviceEvent
from exporter.explain.boots import TimedEvent
from exporter.explain.files import Refused
from exporter.gpus.vendors import VENDORS
from exporter.health.path_state import RememberedPath
from exporter.health.rule import ConditionRule
from exporter.health.rules import RULES
from exporter.health.rules.presence import gpu_start_failed, gpu_unresponsive
from exporter.health.state import NEVER, STATE_VERSION, Finding, State
from exporter.health.tracker import Tracker

MAX_GPUS = 256
# Stands for the NVIDIA GPUs that no line names, so that a reload of their driver can clear a fault of the node.
UNNAMED_GPU = "unnamed"
# These rules pair a logged event with a GPU that gives no reading. The other conditions need a real reading.
EVENT_OF_CONDITION = {gpu_start_failed.name: "start_failed", gpu_unresponsive.name: "probe_failed"}


def findings_of(timed_events: Collection[TimedEvent], config: Config) -> list[Finding]:
    """Returns the findings that are open at the end of the boot's log."""
    if not timed_events:
        return []
    events = [timed.event for timed in timed_events]
    last_seconds = max(event.boot_seconds for event in events) + 1
    now = Moment(last_seconds, last_seconds)
    devices = filter(None, (DeviceEvent.named(event.event) for event in events))
    path = RememberedPath(network_functions={device.address: "" for device in devices if not device.sxid})
    # On its first read of a log, the tracker only watches old faults. `has_read_log` turns that off.
    saved = State(STATE_VERSION, has_read_log=True, path=path)
    tracker = Tracker(saved, "", _for_a_log(config), now, is_daemon=False)
    snapshot = _snapshot(timed_events, config, now)
    tracker.apply_reading(snapshot, now)  # The tracker takes any number of events only for GPUs that it knows.
    tracker.add_events(events)
    tracker.apply_reading(snapshot, now)
    return tracker.state.open_findings


def _for_a_log(config: Config) -> Config:
    """Returns the config without the rules that need a reading, and with nothing that depends on the present time."""
    actions = dict(config.health.actions)
    for name, rule in RULES.items():
        if isinstance(rule, ConditionRule) and name not in EVENT_OF_CONDITION:
            actions[name] = "none"
    thresholds = {gpu_unresponsive.name: 0.0}
    return replace(config, health=replace(config.health, actions=actions, thresholds=thresholds, backlog=math.inf))


def _snapshot(timed_events: Collection[TimedEvent], config: Config, now: Moment) -> Snapshot:
    """Returns the GPUs that the log names. One has failed if its driver could not start it since its last load."""
    vendors: dict[str, Vendor] = {}
    for event, line in timed_events:
        if event.gpu and event.gpu not in config.sampling.ignore_gpus:
            vendors[event.gpu] = "amd" if line.message.startswith("amdgpu") else "nvidia"
    if len(vendors) > MAX_GPUS:
        raise Refused(f"one boot names more than {MAX_GPUS} GPUs. Give the log of one machine")
    vendors[UNNAMED_GPU] = "nvidia"

    logged_at = {(event.gpu, event.event): event.boot_seconds for event, _ in timed_events}
    gpus, bus = [], {}
    for address, vendor in vendors.items():
        driver, failure = VENDORS[vendor].kernel_driver, None
        if logged_at.get((address, "probe_failed"), NEVER) > logged_at.get((address, DRIVER_LOADED), NEVER):
            driver, failure = "", Failure("no_driver")
        # NVIDIA's line for a load names no GPU. It follows the probes, so it says nothing of one that failed.
        elif logged_at.get((address, "start_failed"), NEVER) > logged_at.get(("", DRIVER_LOADED), NEVER):
            failure = Failure("lost")
        gpus.append(GpuStatus(address, vendor, Identity(), failure=failure))
        bus[address] = BusDevice(vendor, driver)
    return Snapshot(now, tuple(gpus), bus)
