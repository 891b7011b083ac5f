"""The NVIDIA source."""

import pynvml

from exporter.config import Config
from exporter.readings.base import Vendor
from exporter.readings.gpu import Driver, Gpu, Occupancy
from exporter.sources import units
from exporter.sources.base import Parts, SourceError
from exporter.sources.nvidia.device import Device
from exporter.sources.nvidia.nvml import call, pci_address
from exporter.sources.nvidia.occupancy import read_occupancy


class NvmlSource:
    def __init__(self, config: Config) -> None:
        self._settings = config.nvidia
        self._devices: dict[str, Device] = {}

    def open(self) -> Driver:
        if not hasattr(pynvml, "nvmlDeviceGetTemperatureV"):
            raise SourceError(
                "version_mismatch",
                f"{pynvml.__file__} is not a current nvidia-ml-py; the pynvml and nvidia-ml-py3 packages replace it",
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
            binding_path=pynvml.__file__,
        )

    def count(self) -> int:
        return units.within(int(call("nvmlDeviceGetCount")), 0, 1024)

    def identify(self, index: str) -> dict[str, Vendor]:
        return {pci_address(call("nvmlDeviceGetPciInfo", call("nvmlDeviceGetHandleByIndex", int(index)))): "nvidia"}

    def read(self, address: str) -> Gpu:
        device = self._devices.get(address)
        if device is None:
            handle = call("nvmlDeviceGetHandleByPciBusId", address)
            device = self._devices[address] = Device(handle, self._driver_version, gpm=self._settings.gpm)
        try:
            return device.read()
        except SourceError:
            del self._devices[address]
            device.release()
            raise

    def occupancy(self, address: str) -> Occupancy:
        return read_occupancy(call("nvmlDeviceGetHandleByPciBusId", address))

    def close(self) -> None:
        call("nvmlShutdown")
