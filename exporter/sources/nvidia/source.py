"""The NVIDIA source."""

from contextlib import suppress

import pynvml

from exporter.config import Config
from exporter.readings import Driver, Gpu, Vendor
from exporter.sources import units
from exporter.sources.base import Parts, SourceError
from exporter.sources.nvidia.device import Device
from exporter.sources.nvidia.nvml import call, pci_address


class NvmlSource:
    def __init__(self, config: Config) -> None:
        self._settings = config.nvidia
        self._addresses_by_index: dict[int, str] = {}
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

    def list_gpus(self) -> dict[str, Vendor]:
        for index in range(units.within(call("nvmlDeviceGetCount"), 0, 1024)):
            if index not in self._addresses_by_index:
                # The count includes GPUs that are lost or forbidden. The PCI bus still names those.
                with suppress(SourceError):
                    pci_info = call("nvmlDeviceGetPciInfo", call("nvmlDeviceGetHandleByIndex", index))
                    self._addresses_by_index[index] = pci_address(pci_info)
        return dict.fromkeys(self._addresses_by_index.values(), "nvidia")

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

    def close(self) -> None:
        call("nvmlShutdown")
