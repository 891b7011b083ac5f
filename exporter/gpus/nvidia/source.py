"""The source of NVIDIA readings, which uses NVML."""

import os
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import pynvml

from exporter.base import units
from exporter.base.records import SourceError
from exporter.base.sysfs import loaded_libraries, names_in
from exporter.config import Config
from exporter.core.gpu import Driver, Gpu, Occupancy, Vendor, XidsSeen
from exporter.gpus.nvidia.device import Device, DeviceHistory
from exporter.gpus.nvidia.nvml import CORRUPTED_INFOROM, call, forget_statuses, pci_address, statuses_seen
from exporter.gpus.nvidia.occupancy import read_occupancy
from exporter.gpus.nvidia.xid_listener import XidListener
from exporter.gpus.source import GpuSource, Parts

CLASHING = ("pynvml", "nvidia_ml_py3")


class NvmlSource(GpuSource):
    """Reads NVIDIA GPUs through NVML."""

    def __init__(self, config: Config, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._config = config
        self._devices: dict[str, Device] = {}
        self._listener_name = os.urandom(8).hex()
        self._histories: dict[str, DeviceHistory] = {}
        self._being_read: set[str] = set()
        self._watching = threading.Lock()
        self._has_new_xids = threading.Event()

    def open(self) -> Driver:
        installed = _distributions()
        if not hasattr(pynvml, "nvmlDeviceGetTemperatureV"):
            culprits = " and ".join(f"{name} {installed[name]}" for name in CLASHING if name in installed)
            raise SourceError(
                "version_mismatch", f"{culprits or 'an old pynvml'} at {pynvml.__file__} hides nvidia-ml-py", "exporter"
            )
        call("nvmlInit")
        parts = Parts()
        self._driver_version = units.text(call("nvmlSystemGetDriverVersion"))
        # Not `_v2`, which needs libcuda: utility-only containers have none.
        cuda = parts.one("cuda", lambda: call("nvmlSystemGetCudaDriverVersion"))
        return Driver(
            driver_version=self._driver_version,
            cuda_version=f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else "",
            library_version=parts.one("library", lambda: units.text(call("nvmlSystemGetNVMLVersion"))) or "",
            library_path=next(iter(loaded_libraries("libnvidia-ml")), ""),
            binding_version=installed.get("nvidia_ml_py", ""),
            binding_path=pynvml.__file__,
        )

    def count(self) -> int:
        return units.within(int(call("nvmlDeviceGetCount")), 0, 1024)

    def identify(self, index: int) -> dict[str, Vendor]:
        return {pci_address(call("nvmlDeviceGetPciInfo", call("nvmlDeviceGetHandleByIndex", index))): "nvidia"}

    def read(self, address: str) -> Gpu:
        if address not in self._histories:
            xids = XidListener(self._listener_name, self._has_new_xids.set)
            self._histories[address] = DeviceHistory(xids, self._clock)
        history = self._histories[address]
        forget_statuses()
        self._being_read.add(address)
        try:
            if address not in self._devices:
                handle = call("nvmlDeviceGetHandleByPciBusId", address)
                self._devices[address] = Device(handle, self._driver_version, self._config, history, self._clock)
            return self._devices[address].read()
        except SourceError:
            history.xids.register_again()
            if CORRUPTED_INFOROM in statuses_seen():
                history.inforom.record_corruption()
            if device := self._devices.pop(address, None):
                device.release()
            raise
        finally:
            self._being_read.remove(address)

    def xids(self) -> dict[str, XidsSeen]:
        self._collect_xids(self._histories.copy())
        return self._xid_totals()

    def next_xids(self, interval_seconds: float) -> dict[str, XidsSeen]:
        """Waits for a new Xid, and returns the totals by address.

        It polls, as DCGM does, so that no thread stays inside the library. A GPU whose last reading failed is skipped.
        """
        while not self._has_new_xids.is_set():
            time.sleep(interval_seconds)
            with self._watching:
                self._collect_xids(self._devices.copy())
        self._has_new_xids.clear()
        return self._xid_totals()

    def forget_answers(self) -> None:
        for device in self._devices.copy().values():
            device.must_forget = True

    def occupancy(self, address: str) -> Occupancy:
        return read_occupancy(call("nvmlDeviceGetHandleByPciBusId", address))

    def close(self) -> None:
        # The lock is never released, so that `next_xids` cannot call the library after it has shut down.
        self._watching.acquire()
        call("nvmlShutdown")

    def _collect_xids(self, addresses: Iterable[str]) -> None:
        for address in addresses:
            # A reading empties the queue itself. If it is stuck, a second call to that GPU would stick too.
            if address not in self._being_read:
                self._histories[address].xids.collect()

    def _xid_totals(self) -> dict[str, XidsSeen]:
        histories = self._histories.copy()
        return {address: totals for address, history in histories.items() if (totals := history.xids.totals())}


def _distributions() -> dict[str, str]:
    """Returns the version of each distribution that is installed beside the binding. Three of them provide pynvml."""
    module = Path(pynvml.__file__)
    folder = module.parent.parent if module.name == "__init__.py" else module.parent
    names = (name.removesuffix(".dist-info") for name in names_in(str(folder)) if name.endswith(".dist-info"))
    return {name: version for name, _, version in (name.partition("-") for name in names)}
