"""The two sources of AMD readings: the amdgpu driver's files, and AMD SMI."""

import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from exporter.base.records import SourceError
from exporter.config import Config
from exporter.core.gpu import Driver, Gpu
from exporter.gpus.amd import identity
from exporter.gpus.amd.binding import load_binding
from exporter.gpus.amd.card import Card, is_asleep, require_driver
from exporter.gpus.amd.files import CardFiles
from exporter.gpus.amd.library import CardFilesAndLibrary, CardLibrary, call
from exporter.gpus.source import GpuSource


class SysfsSource(GpuSource):
    """Reads AMD GPUs from the amdgpu driver's files. It needs no ROCm."""

    def __init__(self, config: Config, clock: Callable[[], float] = time.monotonic) -> None:
        self._config = config
        self._clock = clock
        self._sysfs = config.sampling.sysfs
        self._cards: dict[str, Card] = {}
        self._times_told_to_forget = 0  # a count, so that a card that is being read does not miss it

    def open(self) -> Driver:
        if not Path(self._sysfs, "bus/pci/drivers/amdgpu").is_dir():
            raise SourceError("no_driver", "the amdgpu driver is not loaded")
        return Driver(identity.driver_version(self._sysfs))

    def count(self) -> int:
        return len(identity.bound_addresses(self._sysfs))

    def read(self, address: str) -> Gpu:
        # A card that fails is set up again next time, because it may come back with another hwmon folder or driver.
        card = self._cards.pop(address, None)
        driver_link = require_driver(self._device(address))
        if card is None or card.driver_link != driver_link:
            card = Card(self._config, address, self._values(address), driver_link, self._clock)
        reading = card.read(self._times_told_to_forget)
        self._cards[address] = card
        return reading

    def forget_answers(self) -> None:
        self._times_told_to_forget += 1

    def _device(self, address: str) -> str:
        return f"{self._sysfs}/bus/pci/devices/{address}"

    def _values(self, address: str) -> CardFiles:
        return CardFiles(self._device(address))


class AmdSmiSource(SysfsSource):
    """Reads AMD GPUs through AMD SMI. With `amd.backend: auto`, the library reads only what sysfs cannot give."""

    def open(self) -> Driver:
        driver_version = super().open().driver_version
        self._amdsmi, driver = load_binding(self._config.amd.rocm_path)
        if self._sysfs != "/sys" and not Path("/sys/bus/pci/drivers/amdgpu").is_dir():
            raise SourceError("no_library", f"AMD SMI reads /sys, and cannot be pointed at {self._sysfs}")
        # Starting the library opens every render node, which wakes the card behind it.
        if asleep := [address for address in identity.bound_addresses(self._sysfs) if is_asleep(self._device(address))]:
            raise SourceError("asleep", f"starting AMD SMI would wake {asleep[0]}")
        call(self._amdsmi, "amdsmi_init")
        # Later partitions have addresses of their own, or repeat the card's address. Only the first one is read.
        self._handles: dict[str, object] = {}
        for handle in call(self._amdsmi, "amdsmi_get_processor_handles"):
            self._handles.setdefault(call(self._amdsmi, "amdsmi_get_gpu_device_bdf", handle).lower(), handle)
        return replace(driver, driver_version=driver_version)

    def close(self) -> None:
        call(self._amdsmi, "amdsmi_shut_down")

    def _values(self, address: str) -> CardFiles:
        if address not in self._handles:
            # Without access to /dev/dri, 6.x libraries give every GPU the address 0000:00:00.0.
            raise SourceError("not_found", "AMD SMI does not list it; check access to /dev/dri and /dev/kfd")
        kind = CardLibrary if self._config.amd.backend == "amdsmi" else CardFilesAndLibrary
        return kind(self._device(address), self._amdsmi, self._handles[address])
