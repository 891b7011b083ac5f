"""A node and its daemon in memory, on a clock of their own. Incident files and the simulator both drive it.

The inventory, the counter filter, the kernel line parser, the tracker, the verdict and the state's JSON are the real
ones. Only the workers, the files and the clock are stood in for.
"""

import re
from dataclasses import dataclass, field
from itertools import count

from msgspec import ValidationError, convert, inspect, json
from msgspec.structs import replace

from exporter.base.clock import Moment
from exporter.base.records import Failure
from exporter.config import Config
from exporter.core.gpu import FABRIC_HEALTH, FABRIC_STATES, RECOVERY_ACTIONS, Gpu, Identity, Link, Memory, XidsSeen
from exporter.core.report import Report
from exporter.core.snapshot import BusDevice, Snapshot
from exporter.doctor.readings import CudaStart
from exporter.gpus.amd.card import PCIE_ERRORS, RESIDENCIES
from exporter.gpus.amd.library import READABLE_BLOCKS
from exporter.gpus.inventory import Inventory
from exporter.gpus.nvidia.gpm import PERCENT_METRICS
from exporter.gpus.nvidia.link_quality import C2C_ERROR_FIELDS
from exporter.gpus.vendors import VENDORS
from exporter.health import migration
from exporter.health.collector import HealthCollector
from exporter.health.service import ROUTINE_SAVE_SECONDS, persistent_part
from exporter.health.state import AckedBy, LogBatch
from exporter.health.state_file import EMPTY
from exporter.health.tracker import Tracker
from exporter.health.verdict import open_findings, verdict_of
from tests.rigs.mistakes import Mistake, require_known
from tests.rigs.simulated_path import SimulatedPath
from tests.rigs.simulated_slurm import SimulatedSlurm

GIB = 1 << 30
START = Moment(wall_seconds=1_800_000_000, boot_seconds=100_000)
SEVERITIES = ("corrected", "uncorrected")
IDLE_WATTS = 100
MOST_GPUS = 15  # `address_of` has no bus number for more
# It leaves alone what the kernel itself writes in angle brackets, such as <unknown>.
PLACEHOLDER = re.compile(r"<\s*(?:gpu|slot)[^<>]*>|<[a-z]+[ _-]?\d+>", re.IGNORECASE)

ECC_LABELS = (
    ("dram", "sram", "all", "umc", *READABLE_BLOCKS,
     "athub", "df", "smn", "sem", "mp0", "mp1", "fuse", "mca", "vcn", "jpeg",
     "ih", "mpio"),
    (*SEVERITIES, "deferred"),
)  # fmt: skip
THROTTLE_REASONS = (
    *RESIDENCIES, "idle", "application_clocks", "hardware_slowdown", "sync_boost", "software_thermal",
    "hardware_thermal", "power_brake", "display_clock", "board_limit", "reliability", "thermal",
)  # fmt: skip
LINK_ERRORS = ("replay", "recovery", "crc", "failed_recovery", "receive", "integrity", "effective", "symbol")
PARTS = (
    "activity", "bad_pages", "clock", "clock_max", "codec_utilization", "compute_capability", "ecc", "ecc_lifetime",
    "ecc_mode", "energy", "fabric", "fan", "identity", "link_capacity", "link_errors", "link_state", "link_traffic",
    "links", "memory", "partition_memory", "partitions", "pcie_errors", "pcie_link", "pcie_max", "pcie_traffic",
    "power", "power_limit", "processes", "recovery_action", "remapped_rows", "repair_pending", "table", "temperature",
    "temperature_limit", "temperature_margin", "throttle", "throttle_time", "utilization", "xid_events",
    "partition_activity", "process_utilization", "link_bit_errors", "c2c_errors",
)  # fmt: skip
SENSORS = ("core", "hotspot", "memory")
LIMITS = ("max_operating", "slowdown", "shutdown")
CLOCKS = ("graphics", "memory", "sm", "video")
# What the sources can give for each label of a field, in order.
LABELS = {
    "gaps": (PARTS,),
    "utilization_ratio": (("compute", "memory", "encoder", "decoder"),),
    "activity_ratio": (PERCENT_METRICS,),
    "temperature_celsius": (SENSORS,),
    "temperature_limit_celsius": (SENSORS, LIMITS),
    "temperature_margin_limit_celsius": (LIMITS,),
    "clock_hertz": (CLOCKS,),
    "clock_max_hertz": (CLOCKS,),
    "throttle_active": (THROTTLE_REASONS,),
    "throttle_seconds_total": (THROTTLE_REASONS,),
    "throttle_ticks_total": (RESIDENCIES,),
    "ecc_enabled": (("current", "pending"),),
    "ecc_errors_total": ECC_LABELS,
    "ecc_lifetime_errors_total": ECC_LABELS,
    "remapped_rows": (SEVERITIES,),
    "bad_pages": (("retired", "pending", "failed"),),
    "repair_pending": (("row_remap", "page_retirement", "channel", "tpc"),),
    "pcie_errors_total": (PCIE_ERRORS,),
    "c2c_errors_total": (C2C_ERROR_FIELDS,),
    "errors_total": (LINK_ERRORS,),
}
CHOICES = {"recovery_action": RECOVERY_ACTIONS, "fabric_state": FABRIC_STATES, "fabric_health": FABRIC_HEALTH}


def require_choice(name, value, choices):
    if value not in choices:
        raise Mistake(f"{name} cannot be {value!r}; it is one of {', '.join(choices)}", name)


def check_keys(mapping, kind):
    """Checks the keys of what will become a struct, and those values that are one of a few words."""
    kinds = {it.name: it.type for it in kind.fields}
    for key, value in mapping.items():
        require_known("key", key, kinds)
        field_kind = kinds[key].types[0] if isinstance(kinds[key], inspect.UnionType) else kinds[key]
        if isinstance(field_kind, inspect.LiteralType) and value is not None:
            require_choice(key, value, field_kind.values)


def check_labels(path, value=None):
    words = path.split(".")
    for place, word in enumerate(words[:1] if words[0] != "links" else words, 1):
        for label, known in zip(words[place:], LABELS.get(word, ()), strict=False):
            require_known(f"{word} label", label, known)
    if isinstance(value, dict):
        for key, inner in value.items():
            check_labels(f"{path}.{key}", inner)


def address_of(number):
    return f"0000:{0x10 * (number + 1):02x}:00.0"


def h100(number, total):
    return Gpu(
        Identity(number, "NVIDIA H100 80GB HBM3", architecture="hopper", compute_capability=(9, 0)),
        memory=Memory(80 * GIB, 79 * GIB, 0, GIB),
        mig_enabled=False,
        persistence_mode=True,
        lists_every_process=True,
        inforom_corrupt=False,
        power_limit_watts=700,
        utilization_ratio={"compute": 0.0},
        energy_joules_total=START.boot_seconds * IDLE_WATTS,
        throttle_seconds_total=dict.fromkeys(("power_cap", "software_thermal", "hardware_thermal", "power_brake"), 0),
        ecc_enabled={"current": True, "pending": True},
        ecc_errors_total={(block, severity): 0 for block in ("dram", "sram") for severity in SEVERITIES},
        remapped_rows=dict.fromkeys(SEVERITIES, 0),
        row_remap_failed=False,
        repair_pending={"row_remap": False},
        recovery_action="none",
        pcie_generation=5,
        pcie_width_lanes=16,
        pcie_max_width_lanes=16,
        pcie_errors_total={"replay": 0},
        links=tuple(Link("nvlink", port, up=True, errors_total={"crc": 0, "recovery": 0}) for port in range(18)),
        fabric_state="completed",
        fabric_health="healthy",
    )


def mi300x(number, total):
    peers = [address_of(other) for other in range(total) if other != number]
    return Gpu(
        Identity(number, "AMD Instinct MI300X", architecture="gfx942"),
        suspended=False,
        power_limit_watts=750,
        memory=Memory(192 * GIB, 192 * GIB, 0),
        utilization_ratio={"compute": 0.0},
        energy_joules_total=START.boot_seconds * IDLE_WATTS,
        throttle_seconds_total=dict.fromkeys(("power_cap", "socket_thermal", "memory_thermal", "prochot"), 0),
        ecc_errors_total={(block, severity): 0 for block in ("umc", "xgmi_wafl") for severity in SEVERITIES},
        bad_pages={"retired": 0, "pending": 0, "failed": 0},
        pcie_generation=5,
        pcie_width_lanes=16,
        pcie_max_width_lanes=16,
        pcie_errors_total={"replay": 0},
        links=tuple(Link("xgmi", port, peer, up=True) for port, peer in enumerate(peers, 1)),
    )


MODELS = {"h100": ("nvidia", h100), "mi300x": ("amd", mi300x)}
GPU_TYPE = inspect.type_info(Gpu)


def with_value(record, path, change, kind=GPU_TYPE):
    """A copy in which `change` has been applied at a path such as links.7.up or ecc_errors_total.dram.corrected."""
    if not path:
        return change(record, kind)
    name, *rest = path
    match kind:
        case inspect.UnionType(types=(inner, inspect.NoneType())) if record is not None:
            return with_value(record, path, change, inner)
        case inspect.StructType(fields=fields) if record is not None:
            kinds = {it.name: it.type for it in fields}
            require_known("name", name, kinds)
            value = with_value(getattr(record, name), rest, change, kinds[name])
            if value is None and not isinstance(kinds[name], inspect.UnionType):
                raise Mistake(f"{name} cannot be removed as a whole", name)
            return replace(record, **{name: value})
        case inspect.DictType(key_type=key_kind):
            size = len(key_kind.item_types) if isinstance(key_kind, inspect.TupleType) else 1
            key = tuple(path[:size]) if size > 1 else name
            if len(path) >= size:
                changed = record | {key: with_value(record.get(key), path[size:], change, kind.value_type)}
                return {key: value for key, value in changed.items() if value is not None}
        case inspect.VarTupleType() if record and isinstance(record[0], Link):
            if name != "all" and name not in [str(link.port) for link in record]:
                raise Mistake(f"there is no link {name}", name)
            changed = (
                with_value(link, rest, change, kind.item_type) if name in ("all", str(link.port)) else link
                for link in record
            )
            return tuple(link for link in changed if link is not None)
    raise Mistake(f"'{'.'.join(path)}' does not name a value; docs/development/incidents.md has examples", name)


def python_type(kind):
    match kind:
        case inspect.UnionType(types=(inner, _)):
            return python_type(inner)
        case inspect.StructType(cls=cls):
            return cls
        case inspect.TupleType(item_types=items):
            return tuple[tuple(map(python_type, items))]
        case inspect.VarTupleType(item_type=item):
            return tuple[python_type(item), ...]
        case inspect.DictType(key_type=key, value_type=value):
            return dict[python_type(key), python_type(value)]
    return {inspect.BoolType: bool, inspect.IntType: int, inspect.FloatType: float}.get(type(kind), str)


def converted(path, value, kind):
    """The value as the field holds it, if a GPU could report it."""
    if path in CHOICES:
        require_choice(path, value, CHOICES[path])
    elif isinstance(kind, inspect.LiteralType):
        require_choice(path, value, kind.values)
    wanted = python_type(kind)
    if isinstance(value, dict) and hasattr(wanted, "__struct_fields__"):
        check_keys(value, inspect.type_info(wanted))
    try:
        result = convert(value, wanted)
    except ValidationError:
        forms = {bool: "true or false", int: "a whole number", float: "a number", str: "text, in quotes"}
        forms[Failure] = "a gap, such as {reason: error}"
        advice = f"it is {forms[wanted]}" if wanted in forms else "name one of its parts, after a dot"
        raise Mistake(f"{path} cannot be {value!r}; {advice}", path) from None
    if wanted in (int, float) and "celsius" not in path and not result >= 0:
        raise Mistake(f"{path} cannot be {value!r}; it is 0 or more", path)
    if wanted is float and "_ratio." in path and result > 1:
        raise Mistake(f"{path} cannot be {value!r}; it is from 0 to 1", path)
    return result


@dataclass
class SimulatedGpu:
    """What one GPU would answer if it were asked now."""

    address: str
    vendor: str
    values: Gpu
    rates: dict = field(default_factory=lambda: {"energy_joules_total": IDLE_WATTS})  # growth each second, by path
    failure: Failure | None = None
    failing_since: float = 0
    answers_late: bool = False
    on_bus: bool = True
    is_bound: bool = True
    device_id: int = 1
    xid_events: dict = field(default_factory=dict)

    def set(self, path, value):
        def change(_, kind):
            return None if value is None else converted(path, value, kind)

        check_labels(path, value)
        self.values = with_value(self.values, path.split("."), change)

    def rise(self, path, rate):
        def require_number(value, kind):
            if python_type(kind) not in (int, float):
                raise Mistake(f"{path} is not a number, so it cannot rise; use 'set'", path)
            if value is None and rate:
                raise Mistake(f"this GPU reports no {path}; 'set' it before it can rise", path)
            return value

        check_labels(path)
        with_value(self.values, path.split("."), require_number)
        if not rate >= 0:
            raise Mistake(f"{path} cannot rise by {rate:g}; a rate is 0 or more", path)
        self.rates[path] = rate

    def grow(self, seconds):
        for path, rate in self.rates.items():
            if "." not in path and (value := getattr(self.values, path)) is not None:
                # Energy grows in every step of every incident, so it takes a short cut.
                self.values = replace(self.values, **{path: value + rate * seconds})
            elif rate:
                self.values = with_value(
                    self.values,
                    path.split("."),
                    lambda value, _, amount=rate * seconds: None if value is None else value + amount,
                )

    def start_again(self):
        """What starts from zero when the driver starts the GPU. amdgpu keeps its error counts through a reset."""
        if self.values.energy_joules_total is not None:
            self.set("energy_joules_total", 1)
        if self.vendor == "nvidia":
            self.clear_error_counts()

    def clear_error_counts(self):
        self.values = replace(self.values, ecc_errors_total=dict.fromkeys(self.values.ecc_errors_total, 0))


class SimulatedNode:
    """Each public method is a step of an incident file; see docs/development/incidents.md."""

    def __init__(self, model="h100", gpus=4, config=None, data_path=False):
        if model not in MODELS:
            raise Mistake(f"the model must be one of {', '.join(MODELS)}", "model")
        if not 1 <= gpus <= MOST_GPUS:
            raise Mistake(f"a node has from 1 to {MOST_GPUS} GPUs", "gpus")
        vendor, make = MODELS[model]
        self.settings = config or Config()
        self.now = START
        self.gpus = [SimulatedGpu(address_of(number), vendor, make(number, gpus)) for number in range(gpus)]
        self.data_path = SimulatedPath(self.gpus) if data_path else None
        self.tracker = self.snapshot = None
        self._saved, self._saved_at = EMPTY, 0
        self.slurm = SimulatedSlurm()
        self.readings = self._paused_at = 0
        self._serials, self._boots, self._listeners = count(1), count(1), count(1)
        self._cuda = CudaStart()
        self._boot_id, self._log, self._lines_read = "boot-0", [], 0
        for gpu in self.gpus:
            self.swap(gpu)

    def set(self, gpu, values):
        for path, value in values.items():
            if path == "device_id":
                gpu.device_id = value
            else:
                gpu.set(path, self._with_addresses(value) if isinstance(value, str) else value)

    def rise(self, gpu, rates):
        for path, rate in rates.items():
            gpu.rise(path, rate)

    def path(self, names, values):
        if names == "all" and values.keys() == {"readable"}:
            self._with_path().is_readable = bool(values["readable"])
            return
        for part in self._with_path().chosen(names):
            for name, value in values.items():
                part.set(name, value)

    def forget(self, name):
        for part in self._with_path().chosen(name):
            if not self._running().forget_device(part.address, AckedBy("operator"), self.now):
                raise Mistake(f"{part.name} is not remembered")
        self._poll()

    def _with_path(self):
        if self.data_path is None:
            raise Mistake("this node has no data path; write 'node: {data_path: true}'")
        return self.data_path

    def fail(self, gpu, reason, detail="", call="", origin="target", late=False):
        """Stops a GPU's readings, for a reason of `gpunode_gpu_failure_info`.

        A `timeout` names the `call` that hangs, or is `late` if the answers do come. `origin` is `target` (the GPU),
        `library` (which will not start), `exporter` or `slowness`.
        """
        gpu.failure, gpu.failing_since = Failure(reason, detail, call, origin=origin), self.now.boot_seconds
        gpu.answers_late = late

    def answer(self, gpu):
        gpu.failure = None

    def unplug(self, gpu):
        gpu.on_bus = False

    def plug(self, gpu):
        gpu.on_bus = True

    def unbind(self, gpu):
        gpu.is_bound = False

    def bind(self, gpu):
        gpu.is_bound = True
        gpu.start_again()
        gpu.clear_error_counts()

    def swap(self, gpu):
        number = next(self._serials)
        self.set(gpu, {"identity.serial": f"SERIAL{number}", "identity.uuid": f"GPU-{number:08}"})

    def reset(self, gpu):
        """Resets a GPU by hand. Its energy and, on NVIDIA, its ECC counts go to 0. No other value changes."""
        self._pass(1)
        gpu.start_again()
        if gpu.vendor == "amd":
            self.kernel(f"amdgpu {gpu.address}: GPU reset begin!. Source:  5")
            self.kernel(f"amdgpu {gpu.address}: GPU reset(1) succeeded!")
        self._pass(1)

    def reset_command(self, gpus):
        """`gpunode-exporter reset`, with a vendor's tool that succeeds."""
        self.pause()
        for gpu in gpus:
            self.reset(gpu)
        self.record_reset(gpus)
        self.resume()

    def record_reset(self, gpus):
        if not self._running().paused_until(self.now):
            raise Mistake("pause the daemon first")
        self.tracker.record_reset([gpu.address for gpu in gpus], self._paused_at, self.now)

    def cuda(self, status):
        """Sets what cuInit gives from now on: `ok`, an error's name, or `untried` while there is no answer."""
        self._cuda = (
            None
            if status == "untried"
            else CudaStart(None if status == "ok" else Failure("error", f"{status}: cuInit failed"))
        )

    def xid_event(self, gpu, code):
        if gpu.vendor != "nvidia":
            raise Mistake("only an NVIDIA GPU has Xids")
        gpu.xid_events[code] = gpu.xid_events.get(code, 0) + 1

    def kernel(self, line):
        self._log.append(
            f"3,{len(self._log)},{int(self.now.boot_seconds * 1e6)},-;{self._with_addresses(line)}".encode()
        )
        if self.tracker:
            self._read_log()
            self.tracker.apply_events(self.now)
            self._save()

    def _with_addresses(self, line):
        for number, gpu in enumerate(self.gpus):
            line = line.replace(f"<gpu{number}>", gpu.address).replace(f"<slot{number}>", gpu.address[:-2])
        for name, part in self.data_path.parts.items() if self.data_path else ():
            line = line.replace(f"<{name}>", part.address)
        if unknown := PLACEHOLDER.search(line):
            last = len(self.gpus) - 1
            raise Mistake(f"{unknown[0]} stands for nothing; use <gpu0> to <gpu{last}>, or <slot0> to <slot{last}>")
        return line

    def config(self, config):
        self.settings = config
        if self.tracker:
            self._inventory.config = config
            self.tracker.reconfigure(config)

    def clock_step(self, seconds):
        self.now = self.now._replace(wall_seconds=self.now.wall_seconds + seconds)

    def read(self, times=1):
        for _ in range(times):
            self._pass(self.settings.sampling.idle_interval)
            self._poll()

    def read_after(self, seconds):
        self._pass(seconds)
        self._poll()

    def poll(self, seconds):
        for _ in range(round(seconds)):
            self.read_after(1)

    def wait(self, seconds):
        """Readings come at the idle interval for a window at each end, and about once a window between."""
        interval, window = self.settings.sampling.idle_interval, self.settings.health.window
        left = seconds
        while left > 0:
            is_quiet = min(left, seconds - left) > window
            step = min(max(interval, window * 0.9) if is_quiet else interval, left)
            self._pass(step)
            left -= step
            if self.tracker and step >= interval:
                self._poll()

    def skip(self, seconds):
        self._pass(seconds)

    def undrain(self):
        self.slurm.undrain()

    def drop_drain(self):
        self.slurm.drop_drain()

    def retest(self):
        self.slurm.retest()

    def start(self):
        if self.tracker:
            raise Mistake("the daemon is already running")
        self._pass(1)
        saved = migration.decode(json.encode(self._saved))
        self.tracker = Tracker(saved, self._boot_id, self.settings, self.now, is_daemon=True)
        self._inventory = Inventory(self.settings)
        self._inventory.record_bus(self._bus())
        remembered = {address: (gpu.vendor, gpu.identity) for address, gpu in saved.gpus.items()}
        self._inventory.recall(remembered, has_rebooted=self.tracker.has_rebooted)
        self._lines_read, self._saved_at = 0, self.now.boot_seconds
        self._start_listening()
        self._read_log(is_backlog=True)
        self._poll_and_confirm()

    def stop(self):
        self._hand_over_events()
        self._save(always=True)
        self.kill()

    def kill(self):
        self._running()
        self.tracker = self.snapshot = None
        self._let_go()

    def restart(self):
        self.stop()
        self.start()

    def lose_state(self):
        if self.tracker:
            raise Mistake("stop the daemon first")
        self._saved = EMPTY

    def reboot(self):
        """The daemon starts again if it was running."""
        if was_running := bool(self.tracker):
            self.stop()
        self.now = Moment(self.now.wall_seconds + 300, 1)
        self._boot_id, self._log = f"boot-{next(self._boots)}", []
        for gpu in self.gpus:
            gpu.start_again()
            gpu.clear_error_counts()
            gpu.failing_since = 0
        if self.data_path:
            self.data_path.reboot()
        self._pass(60)
        if was_running:
            self.start()

    def pause(self, seconds=600):
        self._hand_over_events()
        self.tracker.pause(seconds, self.now)
        self._paused_at = self.now.boot_seconds
        self._let_go()
        for known in self._inventory.gpus.values():
            known.counters.record_failure(Failure("no_driver"))
        self._poll()

    def resume(self):
        self._hand_over_events()
        self.tracker.resume(self.now)
        self._start_listening()
        self._poll_and_confirm()

    def ack(self, gpu=None, finding=None, false_alarm=False):
        self._hand_over_events()
        acked_by = AckedBy("operator", is_false_alarm=false_alarm)
        if not self.tracker.acknowledge(gpu.address if gpu else None, finding, acked_by, self.now):
            raise Mistake("no open finding matches")
        self._poll()

    def ack_removed(self, gpu):
        self._running()
        self._inventory.record_bus(self._bus())
        if not self._inventory.forget(gpu.address):
            raise Mistake("that GPU is not missing")
        self.tracker.forget_gpu(gpu.address, AckedBy("operator"), self.now)
        self._poll()

    def verdict(self):
        self._running()
        return verdict_of(self.snapshot, self.settings, self.now)

    def findings(self):
        return open_findings(self.snapshot)

    def series(self, name):
        """Returns the values of one of HealthCollector's families, by their labels. It is no step."""
        (family,) = (family for family in HealthCollector.families if family.short_name == name)
        return dict(family.rows(Report(self.snapshot, self.settings, (), self.now)))

    def _running(self):
        if not self.tracker:
            raise Mistake("the daemon is stopped")
        return self.tracker

    def _save(self, *, always=False):
        state, now = self.tracker.state, self.now.boot_seconds
        if (
            always
            or now - self._saved_at > ROUTINE_SAVE_SECONDS
            or persistent_part(state) != persistent_part(self._saved)
        ):
            self._saved, self._saved_at = state, now

    def _pass(self, seconds):
        self.now = Moment(self.now.wall_seconds + seconds, self.now.boot_seconds + seconds)
        for gpu in self.gpus:
            gpu.grow(seconds)

    def _bus(self):
        return {
            gpu.address: BusDevice(gpu.vendor, VENDORS[gpu.vendor].kernel_driver if gpu.is_bound else "", gpu.device_id)
            for gpu in self.gpus
            if gpu.on_bus
        }

    def _hand_over_events(self):
        self._running()
        self._pass(1)
        self._read_log()
        if not self.tracker.paused_until(self.now):
            for gpu in self.gpus:
                self.tracker.add_xids(gpu.address, XidsSeen(self._listener, dict(gpu.xid_events)), self.now)
        self.tracker.apply_events(self.now)
        self._pass(1)

    def _let_go(self):
        self._pass(1)
        for gpu in self.gpus:
            if gpu.values.persistence_mode is False:
                gpu.start_again()

    def _start_listening(self):
        self._listener = str(next(self._listeners))
        for gpu in self.gpus:
            gpu.xid_events = {}

    def _read_log(self, *, is_backlog=False):
        self.tracker.has_kernel_log = self.settings.health.read_kernel_log
        if self.tracker.has_kernel_log and len(self._log) > self._lines_read:
            batch = LogBatch(
                tuple(self._log[self._lines_read :]), is_backlog, is_from_start=is_backlog, is_catching_up=is_backlog
            )
            self.tracker.add_log(batch, self.now)
            self._lines_read = len(self._log)

    def _poll_and_confirm(self):
        """Makes a reading, and the one that the daemon would make by itself to confirm a fault in view."""
        self._poll()
        if (confirm_at := self.tracker.debouncer.next_reading_at(self.settings)) is not None:
            self._pass(confirm_at - self.now.boot_seconds + 0.01)
            self._poll()

    def _poll(self):
        paused_until = self._running().paused_until(self.now)
        if self.tracker.state.paused_until_seconds and not paused_until:
            self.tracker.resume(self.now)
            self._start_listening()
        self._inventory.record_bus(self._bus())
        self._inventory.add(self.tracker.lost_gpus(self._inventory.bus))
        hardware = {gpu.address: gpu for gpu in self.gpus}
        statuses = tuple(
            known.status(address) if paused_until else self._read_gpu(hardware[address], known)
            for address, known in sorted(self._inventory.gpus.items())
        )
        records = self._cuda, self.data_path and self.data_path.reading(self.settings.data_path)
        snapshot = Snapshot(self.now, statuses, self._inventory.bus, records=records, paused_until_seconds=paused_until)
        self._read_log()
        self.tracker.apply_reading(snapshot, self.now)
        self.snapshot = replace(snapshot, records=(self.tracker.health,))
        self._save()
        self.readings += not paused_until
        self.slurm.run_hook(self.snapshot, self.settings, self.now)

    def _read_gpu(self, gpu, known):
        failure = gpu.failure
        if not (gpu.on_bus and gpu.is_bound):
            failure = Failure("not_found" if gpu.on_bus else "lost")
        elif failure and failure.reason == "timeout":
            failure = replace(failure, stuck_seconds=self.now.boot_seconds - gpu.failing_since)
        if failure:
            if gpu.xid_events:
                self.tracker.add_xids(gpu.address, XidsSeen(self._listener, dict(gpu.xid_events)), self.now)
            status = known.record_failure(gpu.address, failure)
            if gpu.answers_late and failure.reason == "timeout":
                return replace(
                    status, late_reading=known.record(gpu.address, "", gpu.values, self.now.boot_seconds).reading
                )
            return status
        values = gpu.values
        if gpu.vendor == "nvidia":
            values = replace(values, xids_seen=XidsSeen(self._listener, dict(gpu.xid_events)))
        return known.record(gpu.address, "simulated", values, self.now.boot_seconds)
