"""An 8 x MI300X node.

A slot is not a GPU's index, and hive order is not PCI order. The ports of hive node 1 follow a published MI355X
capture (ROCm/mori), and the other nodes are wired to match. Port 0 is unused.
"""

import errno
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tests.rigs.amd.tables import table
from tests.rigs.exporter import Node, merged
from tests.rigs.files import bind, link, pci_device, put, put_all
from tests.rigs.tools import amd_smi_prefix, compiled, debian_programs, require_namespaces

HERE = Path(__file__).parent
BUSES = [0x05, 0x26, 0x46, 0x65, 0x85, 0xA6, 0xC6, 0xE5]
HIVE_NODES = [4, 2, 1, 3, 8, 6, 5, 7]
PORT_BY_DISTANCE = [0, 5, 3, 4, 1, 7, 2, 6]
PORTS_IN_FIRMWARE_ORDER = [0, 3, 1, 2, 7, 6, 4, 5]
HIVE_ID = 0x5A17C0DE12345678
VRAM_BYTES = 206141652992
GTT_BYTES = 1 << 40  # half of the host's memory, which is the driver's default
RAS_BITS = {"umc": 0, "sdma": 1, "gfx": 2, "mmhub": 3, "xgmi_wafl": 7}
RESET_SOURCES = {"job": 1, "ras": 2, "user": 5}
SENSOR_FILES = ("*_busy_percent", "hwmon/*/*_input")
# The errno from a read of gpu_metrics, and from one of a sensor. With None, the sensors read 0.
DRIVER_STATES = {
    "resetting on 6.12": (errno.EPERM, errno.EPERM),
    "resetting on 7.2": (errno.EBUSY, errno.EBUSY),
    "firmware silent": (errno.ETIME, errno.EOPNOTSUPP),
    "firmware hung": (errno.EREMOTEIO, errno.EOPNOTSUPP),
    "firmware stopped": (errno.EOPNOTSUPP, errno.EOPNOTSUPP),
    "fatal error": (errno.EACCES, None),
}


class Wire(NamedTuple):
    gpu: str
    port: int
    peer: str
    received_kib: int
    sent_kib: int


def address_of(number):
    return f"0000:{BUSES[number]:02x}:00.0"


def port_between(own, other):
    return PORT_BY_DISTANCE[(HIVE_NODES[own] - 1) ^ (HIVE_NODES[other] - 1)]


def properties(**values):
    return "\n".join(f"{key} {value}" for key, value in values.items())


class AmdNode(Node):
    def __init__(
        self, folder, version="1.9", *, library=False, firmware_order=False, partitions=1, dies=8, port_map=True
    ):
        super().__init__(folder)
        self.version, self.firmware_order, self.partitions = version, firmware_order, partitions
        self.dies = dies  # MI300A has 6, and MI308X has 4
        self.addresses = [address_of(number) for number in range(8)]
        self.tick = 1
        self.overrides = {address: {} for address in self.addresses}
        self.down_links = set()
        self._resets = 0
        self._working_content = {}  # of the files that fail
        self.prefix = self._use_library() if library else folder / "no-rocm"
        self.library_fault = folder / "library-fault"
        self.environment["STAND_IN_DRM_FAULT"] = str(self.library_fault)
        self._build_host()
        for number in range(8):
            self._build_card(number, port_map)
            self._build_partitions(number)
        self.set_fatal_errors(0)
        self.write()

    def base_config(self):
        if self.wrapper:
            return merged(
                super().base_config(), {"sampling": {"sysfs": "/sys"}, "amd": {"rocm_path": str(self.prefix)}}
            )
        return merged(super().base_config(), {"amd": {"backend": "sysfs"}})

    def call(self, *arguments):
        """The rig is at /sys only for the workers, so the command is given its real place."""
        if arguments[0] in ("metrics", "doctor"):
            arguments += (f"--path.sysfs={self.sysfs}",)
        return super().call(*arguments)

    def device(self, address):
        return self.sysfs / "devices" / f"pci{address[:7]}" / address

    def wires(self):
        """The truth about all 56 links. What one end sent, the other received."""

        def kib(sender, receiver):
            return (1000 * (sender + 1) + receiver + 1) * 1000 * self.tick

        return [
            Wire(address_of(own), port_between(own, other), address_of(other), kib(other, own), kib(own, other))
            for own in range(8)
            for other in range(8)
            if own != other
        ]

    def table_values(self, address):
        number = self.addresses.index(address)
        read, write, status = [0] * 8, [0] * 8, [None] * 8
        for wire in self.wires():
            if wire.gpu == address:
                slot = PORTS_IN_FIRMWARE_ORDER.index(wire.port) if self.firmware_order else wire.port
                read[slot], write[slot] = wire.received_kib, wire.sent_kib
                status[slot] = int((address, wire.port) not in self.down_links)
        values = dict.fromkeys(("prochot", "socket_thm", "vr_thm", "hbm_thm", "lock", "throttle", "throttle_bits"), 0)
        values |= {"edge": 40, "hotspot": 50 + number, "mem_temp": 42 + number, "power": 500 + number}
        values |= {"gfx": 80 + number, "umc": 30, "gfxclk": 2100, "uclk": 1300, "partitions": self.partitions}
        values |= {"energy": self.tick * 500 << 16, "ticks": self.tick * 1000, "ppt": self.tick * 250}
        values |= {"pcie_width": 16, "pcie_speed": 320, "xgmi_width": 16, "xgmi_speed": 32}
        values |= {"replay": number, "rollover": 11, "recovery": 12, "nak_sent": 13, "nak_received": 14}
        values |= {"dies": self.dies, "die_busy": self.overrides[address].get("gfx", values["gfx"])}
        values |= {
            "die_ppt": self.tick * 200,
            "die_thm": 0,
            "die_low_use": self.tick * 100,
            "die_total": self.tick * 300,
        }
        return values | {"read": read, "write": write, "status": status} | self.overrides[address]

    def write(self):
        for address in self.addresses:
            path = self.device(address) / "gpu_metrics"
            if path.parent.exists() and not path.is_fifo() and path not in self._working_content:
                put(path, table(self.version, self.table_values(address)))

    def advance(self):
        self.tick += 1
        self.write()

    def keep_time(self, address, stop):
        """Has every link of one GPU send 1 GiB a second until `stop` is set."""
        started = time.monotonic()
        while not stop.wait(0.02):
            sent = {"write": [2**32 + int((time.monotonic() - started) * 2**20)] * 8}
            put(self.device(address) / "gpu_metrics", table(self.version, self.table_values(address) | sent))

    def set(self, address, **values):
        self.overrides[address] |= values
        self.write()

    def reset(self, address):
        self.set(address, energy=1)

    def let_files_fail(self):
        """Processes that start from now on see the errors of `fail_files` and `enter_state`."""
        self.environment["LD_PRELOAD"] = str(compiled([HERE / "failing_files.c"], ["failing.so"]) / "failing.so")

    def fail_files(self, address, patterns, number, call="read"):
        assert "LD_PRELOAD" in self.environment, "call let_files_fail first"
        self._replace_files(address, patterns, f"fail {call} {number}")

    def enter_state(self, state, *addresses):
        """Puts the driver in one of DRIVER_STATES for these GPUs, or for the whole hive. The memory files go on."""
        of_table, of_sensors = DRIVER_STATES[state]
        for address in addresses or self.addresses:
            self.fail_files(address, ["gpu_metrics"], of_table)
            if of_sensors:
                self.fail_files(address, SENSOR_FILES, of_sensors)
            else:
                self._replace_files(address, SENSOR_FILES, 0)

    def log_for(self, address, *messages, linux="7.2"):
        """Up to 6.12 the driver names itself twice."""
        self.log(*(f"amdgpu {address}: {'' if linux == '7.2' else 'amdgpu: '}{text}" for text in messages))

    def reset_hive(self, address, source, *, linux="7.2", succeeds=True):
        """One GPU begins a reset, and all eight go through it. Error counts stay, and here energy counts on."""
        begin = f"GPU reset begin!. Source:  {RESET_SOURCES[source]}" if linux == "7.2" else "GPU reset begin!"
        self.log_for(address, begin, linux=linux)
        self._resets += 1
        if succeeds:
            self.mend_files()
            for line in ("GPU reset succeeded, trying to resume", f"GPU reset({self._resets}) succeeded!"):
                for gpu in self.addresses:
                    self.log_for(gpu, line, linux=linux)
            return
        self.enter_state("firmware stopped")
        self.log_for(address, "ASIC reset failed with error, -62 for drm dev, amdgpu", linux=linux)
        if linux != "7.2":
            for gpu in self.addresses:
                self.log_for(gpu, f"GPU reset({self._resets}) failed", linux=linux)
        self.log_for(address, "GPU reset end with ret = -62", linux=linux)

    def mend_files(self):
        while self._working_content:
            put(*self._working_content.popitem())
        self.write()

    def _replace_files(self, address, patterns, content):
        for path in [path for pattern in patterns for path in self.device(address).glob(pattern)]:
            self._working_content.setdefault(path, path.read_bytes())
            put(path, content)

    def set_chip(self, address, device_id, gfx_target_version):
        put(self.device(address) / "device", device_id)
        path = self._kfd / f"topology/nodes/{1 + self.addresses.index(address) * self.partitions}/properties"
        put(path, path.read_text().strip().replace("version 90402", f"version {gfx_target_version}"))

    def set_fatal_errors(self, count):
        """The hive keeps one count."""
        lines = [f"current seqno: {count}", f"Fatal Error: count:{count}, last_seqno:{count}"]
        lines += [f"Poison {kind}: count:0, last_seqno:0" for kind in ("Creation", "Consumption")]
        for address in self.addresses:
            put(self.device(address) / "ras/event_state", "\n".join(lines))

    def set_ecc(self, address, block, corrected=0, uncorrected=0, deferred=0):
        """Linux 6.1 has no deferred count, for which give None."""
        text = f"ue: {uncorrected}\nce: {corrected}"
        if block == "umc" and deferred is not None:
            text += f"\nde: {deferred}"
        put(self.device(address) / f"ras/{block}_err_count", text)

    def set_bad_pages(self, address, states):
        lines = (f"0x{4096 + page:08x} : 0x00001000 : {state}\n" for page, state in enumerate(states))
        put(self.device(address) / "ras/gpu_vram_bad_pages", "".join(lines).encode())

    def hang(self, address):
        """Opening a pipe that nobody writes to blocks, as a read of a hung GPU does."""
        pipe = self.device(address) / "pipe"
        os.mkfifo(pipe)
        pipe.replace(pipe.with_name("gpu_metrics"))

    def unhang(self, address):
        path = self.device(address) / "gpu_metrics"
        pipe = path.with_name("pipe")
        os.link(path, pipe)
        put(path, table(self.version, self.table_values(address)))
        with suppress(OSError):
            os.close(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK))
        pipe.unlink()

    def remove(self, address):
        bind(self.sysfs, self.device(address), None)
        (self.sysfs / "bus/pci/devices" / address).unlink()
        self.device(address).rename(self.folder / address)

    def restore(self, address):
        (self.folder / address).rename(self.device(address))
        pci_device(self.sysfs, address, "0x1002", "0x120000", "amdgpu", "0x74a1")

    def unload_driver(self):
        for address in self.addresses:
            bind(self.sysfs, self.device(address), None)
        shutil.rmtree(self.sysfs / "bus/pci/drivers/amdgpu")

    def load_driver(self):
        for address in self.addresses:
            bind(self.sysfs, self.device(address), "amdgpu")

    def _use_library(self):
        require_namespaces()
        prefix = amd_smi_prefix()
        include = debian_programs("libdrm-dev") / "include"
        names = ["libdrm.so.2", "libdrm.so", "libdrm_amdgpu.so.1", "libdrm_amdgpu.so"]
        libdrm = compiled([HERE / "drm.c"], names, f"-I{include}", f"-I{include}/libdrm")
        for name in ("null", "zero", "random", "urandom"):
            put(self.folder / "dev" / name, b"")
        (self.folder / "dev/shm").mkdir()
        (self.folder / "dev/fd").symlink_to("/proc/self/fd")
        # The library holds back some values inside a virtual machine.
        put(self.folder / "cpuinfo", Path("/proc/cpuinfo").read_bytes().replace(b" hypervisor", b""))
        self.wrapper = ["unshare", "-Urm", *map(str, (HERE / "enter.sh", self.folder, prefix, libdrm))]
        return prefix

    def _build_host(self):
        put_all(self.sysfs / "module/amdgpu", initstate="live", version="6.12.12")
        put_all(self.sysfs / "devices/system/cpu", online="0-1", possible="0-1", present="0-1")
        put(self.sysfs / "devices/system/node/node0/cpulist", "0-1")
        put(self.folder / "dev/kfd", b"")
        self._kfd = self.sysfs / "devices/virtual/kfd/kfd"
        link(self.sysfs / "class/kfd/kfd", self._kfd)
        put(self._kfd / "topology/generation_id", 9)
        cpu = self._kfd / "topology/nodes/0"
        zeros = ("simd_count", "location_id", "domain", "hive_id", "drm_render_minor", "array_count")
        zeros += ("simd_arrays_per_engine", "cu_per_simd_array")
        put_all(cpu, gpu_id=0, name="", properties=properties(cpu_cores_count=2, **dict.fromkeys(zeros, 0)))
        classes = self.sysfs / "class"
        for empty in (classes / "net", classes / "scsi_host", self._kfd / "proc", cpu / "io_links", cpu / "p2p_links"):
            empty.mkdir(parents=True)

    def _build_card(self, number, port_map):
        address = address_of(number)
        device = pci_device(self.sysfs, address, "0x1002", "0x120000", "amdgpu", "0x74a1")
        link(device / "subsystem", self.sysfs / "bus/pci")
        put_all(device, subsystem_vendor="0x1002", subsystem_device="0x74a1", revision="0x00", numa_node=0)
        put_all(device, uevent=f"DRIVER=amdgpu\nPCI_ID=1002:74A1\nPCI_SLOT_NAME={address}", local_cpulist="0-1")
        put_all(device, product_name="AMD Instinct MI300X OAM", serial_number=f"FAKE{number:08}")
        put_all(device, product_number="102-G30211-0C", vbios_version="113-M3000100-102")
        put_all(device, unique_id=f"{self.unique_id(number):016x}", xgmi_device_id=self.unique_id(number))
        put_all(device, gpu_busy_percent=80 + number, mem_busy_percent=30, pcie_replay_count=number)
        put_all(device, mem_info_vram_total=VRAM_BYTES, mem_info_vram_used=(number + 1) << 30)
        put_all(device, mem_info_gtt_total=GTT_BYTES, mem_info_gtt_used=(number + 21) << 20)
        put_all(device, max_link_width=16, max_link_speed="32.0 GT/s PCIe", xgmi_physical_id=HIVE_NODES[number] - 1)
        mode = {1: "SPX", 2: "DPX", 3: "TPX", 4: "QPX", self.dies: "CPX"}[self.partitions]
        put_all(device, current_compute_partition=mode, current_memory_partition="NPS1")
        put(device / "power/runtime_status", "active")

        put(device / "ras/features", f"feature mask: {sum(1 << bit for bit in RAS_BITS.values()):#x}")
        self.set_bad_pages(address, "")
        for block in RAS_BITS:
            self.set_ecc(address, block)

        # MI300 has no edge sensor, so there is no temp1.
        hwmon = device / f"hwmon/hwmon{number}"
        put_all(hwmon, temp2_label="junction", temp2_input=(50 + number) * 1000, temp2_crit=100_000)
        put_all(hwmon, temp3_label="mem", temp3_input=(42 + number) * 1000, temp3_crit=105_000)
        put_all(hwmon, name="amdgpu", temp2_emergency=110_000, temp3_emergency=115_000)
        put_all(hwmon, power1_label="PPT", power1_input=(500 + number) * 10**6, power1_cap_min=0)
        put_all(hwmon, **dict.fromkeys(("power1_cap", "power1_cap_max", "power1_cap_default"), 750 * 10**6))
        link(hwmon / "device", device)
        link(self.sysfs / f"class/hwmon/hwmon{number}", hwmon)

        hive = self.device(address_of(HIVE_NODES.index(1))) / "xgmi_hive_info"
        put(hive / "xgmi_hive_id", HIVE_ID)
        link(hive / f"node{HIVE_NODES[number]}", device)
        if hive.parent != device:
            link(device / "xgmi_hive_info", hive)
        if port_map:
            lines = (
                f"{HIVE_NODES[number]:02x}:{port_between(number, other):02x} ->  "
                f"{HIVE_NODES[other]:02x}:{port_between(other, number):02x}"
                for other in sorted(range(8), key=HIVE_NODES.__getitem__)
                if other != number
            )
            put(device / "xgmi_port_num", "\n".join(lines))

    @staticmethod
    def unique_id(number):
        return 0x1122334455667700 + number * 0x0100000000000101

    def _build_partitions(self, number):
        # Seven spare DRM devices exist whatever the mode.
        for part in range(8):
            spare = self.sysfs / f"devices/platform/amdgpu_xcp_{number * 7 + part - 1}"
            owner = spare if part else self.device(address_of(number))
            minor = 128 + number * 8 + part
            for name, device_minor in ((f"card{minor - 127}", minor - 127), (f"renderD{minor}", minor)):
                put(owner / "drm" / name / "dev", f"226:{device_minor}")
                link(owner / "drm" / name / "device", owner)
                link(self.sysfs / "class/drm" / name, owner / "drm" / name)
            put(self.folder / f"dev/dri/renderD{minor}", address_of(number))
            if part < self.partitions:
                self._build_compute_node(number, part, minor)

    def _build_compute_node(self, number, part, minor):
        parts = self.partitions
        own = 1 + number * parts + part
        node = self._kfd / f"topology/nodes/{own}"
        # The library follows links only to learn the topology, and one to the CPU and to each card is enough.
        others = [0, *(1 + card * parts for card in range(8) if card != number)]
        shape = {
            "simd_count": 1216 // parts,
            "array_count": 32 // parts,
            "num_xcc": self.dies // parts,
            "simd_per_cu": 4,
        }
        shape |= {"simd_arrays_per_engine": 1, "cu_per_simd_array": 10, "cpu_cores_count": 0, "caches_count": 0}
        shape |= {"mem_banks_count": 1, "io_links_count": len(others), "gfx_target_version": 90402}
        where = {"location_id": BUSES[number] << 8 | part, "domain": 0, "drm_render_minor": minor, "hive_id": HIVE_ID}
        who = {"vendor_id": 0x1002, "device_id": 0x74A1, "unique_id": self.unique_id(number)}
        put_all(node, gpu_id=10000 + own, name="ip discovery", properties=properties(**shape, **where, **who))
        put(node / "mem_banks/0/properties", properties(heap_type=1, size_in_bytes=VRAM_BYTES // parts, width=8192))
        (node / "p2p_links").mkdir()
        for place, other in enumerate(others):
            speed = {"weight": 15, "min_bandwidth": 64000, "max_bandwidth": 64000, "flags": 1}
            text = properties(type=11 if other else 2, node_from=own, node_to=other, **speed)
            put(node / f"io_links/{place}/properties", text)
