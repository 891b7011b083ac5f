"""A node of NVIDIA GPUs. A test changes `gpus` or the faults, and calls `write`."""

import random
import re
import time
from importlib import metadata
from itertools import combinations
from pathlib import Path

from tests.rigs.exporter import Node
from tests.rigs.files import pci_device, put
from tests.rigs.nvidia.profiles import MIB, PROFILES, UINT, field, fields_like_getters
from tests.rigs.tools import compiled, pypi_package

HERE = Path(__file__).parent
SCENARIO_SOURCES = [HERE / "scenario.c", HERE / "scenario.h"]
HGX_BUSES = [0x18, 0x2A, 0x3A, 0x5D, 0x9A, 0xAB, 0xBA, 0xDB]
HGX_MODULE_IDS = (2, 4, 1, 3, 7, 5, 6, 8)
BASEBOARD_PROFILES = ("H100", "H200", "B200", "GB200", "GB300", "A100", "V100")
# How many NVLinks join each pair of GPUs.
FOUR_A100 = dict.fromkeys(combinations(range(4), 2), 4)
# Four GPUs of an eight-GPU V100 mesh. Their other ports lead to GPUs that the machine does not have.
HALF_V100_MESH = {(0, 1): 1, (0, 2): 1, (0, 3): 2, (1, 2): 2, (1, 3): 1, (2, 3): 2}
# The whole board, a hybrid cube mesh: two such groups, and links between them that use every port.
WHOLE_V100_MESH = (
    HALF_V100_MESH
    | {(first + 4, second + 4): links for (first, second), links in HALF_V100_MESH.items()}
    | {(0, 4): 2, (1, 5): 2, (2, 6): 1, (3, 7): 1}
)
VOLATILE_ECC_KEY = re.compile(r"(MemoryErrorCounter|TotalEccErrors)/\d/0")


def header_folder(distribution, header):
    return next(Path(file.locate()).parent for file in metadata.files(distribution) if file.name == header)


def stand_in(source, name, includes, *flags):
    quiet = ["-Wno-deprecated-declarations", "-Wno-unused-result"]
    return compiled([HERE / source, *SCENARIO_SOURCES], [name], *(f"-I{path}" for path in includes), *quiet, *flags)


def stand_in_nvml(*flags):
    return stand_in("nvml.c", "libnvidia-ml.so.1", [header_folder("nvidia-nvml-dev", "nvml.h")], *flags)


def stand_in_cuda():
    return stand_in("cuda.c", "libcuda.so.1", [header_folder("nvidia-cuda-runtime", "cuda.h")])


def stand_in_cufft():
    cufft_headers = next(pypi_package("nvidia-cufft==12.0.0.61").rglob("cufft.h")).parent
    return stand_in("cufft.c", "libcufft.so.12", [header_folder("nvidia-cuda-runtime", "cuda.h"), cufft_headers])


def scenario_lines(keys):
    def spelt(value):
        if isinstance(value, bytes):
            return value
        return " ".join(map(str, value if isinstance(value, tuple) else [value])).encode()

    return b"".join(key.encode() + b" " + spelt(value) + b"\n" for key, value in keys.items())


class NvidiaNode(Node):
    def __init__(self, folder, model="H100", count=8, old_driver=False, cuda=False):
        super().__init__(folder)
        profile = PROFILES[model]
        self.scenario = folder / "nvml.scenario"
        self.call_log = folder / "nvml.calls"
        self.lock_file = folder / "nvml.lock"
        self.system = {
            "driver": profile.driver,
            "library": f"{profile.cuda // 1000}.{profile.driver}",
            "cuda": profile.cuda,
            "generation": 1,
            "epoch": time.time(),
        }
        self.addresses = [f"{n // 8:04x}:{HGX_BUSES[n % 8]:02x}:00.0" for n in range(count)]
        # Index, minor and PCI order all differ, as they can on a real node.
        indexes, minors = (random.Random(seed).sample(range(count), count) for seed in (1, 2))
        self.gpus = {
            address: {
                "Index": index,
                "MinorNumber": minor,
                "PciInfo": (int(address[:4], 16), int(address[5:7], 16), 0),
                "UUID": f"GPU-{address[2:4]}{address[5:7]}cafe-0000-4000-8000-00000000{minor:04x}",
                "Serial": f"16509240{minor:05}",
                "VbiosVersion": "96.00.74.00.01",
                "BoardPartNumber": "692-2G520-0200-000",
                **profile.keys,
            }
            for address, index, minor in zip(self.addresses, indexes, minors, strict=True)
        }
        # A baseboard numbers its modules from 1, in an order of its own. Any other card answers 1.
        for number, gpu in enumerate(self.gpus.values()):
            gpu["ModuleId"] = HGX_MODULE_IDS[number % 8] if model in BASEBOARD_PROFILES else 1
        self.has_fields_like_getters = not old_driver
        self.slices = {}
        self.faults = {}
        self.wires = []
        for address in self.addresses:
            pci_device(self.sysfs, address, "0x10de", "0x030200", "nvidia")
        library = stand_in_nvml("-DOLD_DRIVER") if old_driver else stand_in_nvml()
        libraries = [library, stand_in_cuda(), stand_in_cufft()] if cuda else [library]
        self.environment |= {"LD_LIBRARY_PATH": ":".join(map(str, libraries)), "STAND_IN_SCENARIO": str(self.scenario)}
        self.write()

    def write(self):
        keys = self.system | {"count": len(self.gpus)}
        for address, gpu in self.gpus.items():
            index = gpu["Index"]
            keys["at/{}/{}/{}".format(*gpu["PciInfo"])] = index
            fields = fields_like_getters(gpu) if self.has_fields_like_getters else {}
            keys |= {f"{index}/{key}": value for key, value in (fields | gpu).items()}
            for slot, instance in self.slices.get(address, {}).items():
                keys |= {f"{100 * (index + 1) + slot}/{key}": value for key, value in instance.items()}
        for where, fault in self.faults.items():
            keys[f"fault/{self.gpus[where]['Index'] if where in self.gpus else where}"] = fault
        put(self.scenario, scenario_lines(keys))

    def set(self, address, keys):
        self.gpus[address] |= keys
        self.write()

    def fault(self, fault, *places):
        """A place is a GPU's address, or `init`."""
        self.faults |= dict.fromkeys(places, fault)
        self.write()

    def heal(self):
        self.faults.clear()
        self.write()

    def wire(self, mesh):
        """Joins GPUs directly, as FOUR_A100 or HALF_V100_MESH says. A port that is left over is down."""
        free_ports = {}
        for address, gpu in self.gpus.items():
            free_ports[address] = [port for port in range(64) if f"NvLinkState/{port}" in gpu]
            for port in free_ports[address]:
                self._set_port(address, port, peer=None)
        for pair, links in mesh.items():
            for _ in range(links):
                self.wires.append({self.addresses[n]: free_ports[self.addresses[n]].pop(0) for n in pair})
        self._train_wires()

    def _train_wires(self):
        """MIG turns a GPU's links off, and so their far ends too."""
        for wire in self.wires:
            is_up = not wire.keys() & self.slices.keys()
            for (address, port), peer in zip(wire.items(), reversed(wire), strict=True):
                self._set_port(address, port, peer if is_up else None)
        self.write()

    def _set_port(self, address, port, peer):
        """A port with no peer is down, and cannot say what is at its far end."""
        self.gpus[address] |= field("NVLINK_GET_STATE", int(bool(peer)), UINT, port) | {
            f"NvLinkState/{port}": int(bool(peer)),
            f"NvLinkRemoteDeviceType/{port}": 0 if peer else "!3",
            f"NvLinkRemotePciInfo/{port}": self.gpus[peer]["PciInfo"] if peer else "!3",
        }

    def slice(self, address, instances):
        """Turns MIG on. Each instance is slot: (GPU instance id, profile, total MiB, used MiB)."""
        self.slices[address] = {
            slot: {
                "GpuInstanceId": number,
                "Name": f"{self.gpus[address]['Name']} MIG {profile}",
                "UUID": f"MIG-{address[5:7]}{slot:06}-0000-5000-8000-000000000000",
                "MemoryInfo": (total * MIB, 0, used * MIB),
            }
            for slot, (number, profile, total, used) in instances.items()
        }
        self.gpus[address] |= {
            "MigMode": (1, 1),
            "MaxMigDeviceCount": 7,
            "UtilizationRates": "!3",
            "ProcessUtilization": "!3",
            "RemappedRows": "!3",
        }
        self._train_wires()

    def slow_calls(self, milliseconds, *, one_lock=False):
        """Every call but nvmlInit takes this long. Under the driver's one lock they take turns, across processes too,
        and a call that hangs holds up all others."""
        self.system["call_microseconds"] = round(milliseconds * 1000)
        self.system["lock"] = self.lock_file if one_lock else "!3"
        self.write()

    def lock_holds(self):
        """Each call that has held the one lock, and for how many seconds."""
        lines = self.lock_file.read_text().split("\n")[:-1]
        return [(name, float(seconds)) for name, seconds in map(str.split, lines)]

    def set_persistence_mode(self, on):
        for gpu in self.gpus.values():
            gpu["PersistenceMode"] = int(on)
        self.write()

    def xid_event(self, address, code, count=1):
        first = self.gpus[address].get("xids", 0)
        self.set(address, {f"xid/{number}": code for number in range(first, first + count)} | {"xids": first + count})

    def reset(self, address):
        """The driver starts the GPU again, as it also does after the last client has left without persistence mode.

        Energy and the volatile ECC counts begin again. Whatever else the reset cures is for the test to say.
        """
        gpu = self.gpus[address]
        gpu |= {key: 0 for key, value in gpu.items() if VOLATILE_ECC_KEY.match(key) and isinstance(value, int)}
        gpu["TotalEnergyConsumption"] = 1
        self.write()

    def unplug(self, address):
        (self.sysfs / "bus/pci/devices" / address).unlink()
        del self.gpus[address]
        self.write()

    def record_calls(self):
        self.call_log.write_text("")
        self.system["log"] = self.call_log
        self.write()

    def calls(self, name=""):
        """Each as (function, NVML index or place, pid)."""
        return [tuple(line.split()) for line in self.call_log.read_text().splitlines() if line.startswith(name)]
