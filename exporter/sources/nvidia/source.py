"""The NVIDIA source."""

from pathlib import Path

import pynvml

from exporter.config import Config
from exporter.readings.base import Vendor
from exporter.readings.gpu import Driver, Gpu, Occupancy
from exporter.sources import units
from exporter.sources.base import GpuSource, Parts, SourceError
from exporter.sources.nvidia.device import Device
from exporter.sources.nvidia.nvml import call, pci_address
from exporter.sources.nvidia.occupancy import read_occupancy
from exporter.sources.sysfs import loaded_libraries, names_in

CLASHING = ("pynvml", "nvidia_ml_py3")


class NvmlSource(GpuSource):
    def __init__(self, config: Config) -> None:
        self._config = config
        self._devices: dict[str, Device] = {}

    def open(self) -> Driver:
        installed = _distributions()
        if not hasattr(pynvml, "nvmlDeviceGetTemperatureV"):
            culprits = " and ".join(f"{name} {installed[name]}" for name in CLASHING if name in installed)
            raise SourceError(
                "version_mismatch", f"{culprits or 'an old pynvml'} at {pynvml.__file__} hides nvidia-ml-py"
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

    def identify(self, index: str) -> dict[str, Vendor]:
        return {pci_address(call("nvmlDeviceGetPciInfo", call("nvmlDeviceGetHandleByIndex", int(index)))): "nvidia"}

    def read(self, address: str) -> Gpu:
        device = self._devices.get(address)
        if device is None:
            handle = call("nvmlDeviceGetHandleByPciBusId", address)
            device = self._devices[address] = Device(handle, self._driver_version, self._config)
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


def _distributions() -> dict[str, str]:
    """Those beside the binding, with their versions. Three of them install a module named pynvml."""
    module = Path(pynvml.__file__)
    folder = module.parents[module.name == "__init__.py"]
    names = (name.removesuffix(".dist-info") for name in names_in(str(folder)) if name.endswith(".dist-info"))
    return {name: version for name, _, version in (name.partition("-") for name in names)}
