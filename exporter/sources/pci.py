"""Finds GPUs on the PCI bus.

This runs in the serving process, so that it works when every driver call hangs. It reads only `vendor`, `class` and
the `driver` link, which the kernel answers from memory without touching the device.
"""

import os

from exporter.readings.base import Vendor
from exporter.readings.snapshot import BusDevice
from exporter.sources.base import SourceError
from exporter.sources.sysfs import link_name, read_int

VENDORS: dict[int, Vendor] = {0x1002: "amd", 0x10DE: "nvidia"}
# VGA, 3D, other display (MI200) and accelerator (MI300). NVSwitches are bridges, and HDMI audio is multimedia.
GPU_CLASSES = {0x0300, 0x0302, 0x0380, 0x1200}
# ATI's Rage XL and ES1000, the BMC displays of older servers, share AMD's vendor id.
BMC_DISPLAYS = {(0x1002, 0x4752), (0x1002, 0x515E)}


class PciBus:
    def __init__(self, sysfs: str) -> None:
        self._folder = f"{sysfs}/bus/pci/devices"
        self._vendors: dict[str, Vendor | None] = {}

    def scan(self) -> dict[str, BusDevice]:
        try:
            addresses = os.listdir(self._folder)  # noqa: PTH208
        except OSError as error:
            raise SourceError.from_os_error(error, self._folder) from None
        # A node has hundreds of PCI functions, so each is identified once.
        known, self._vendors = self._vendors, {}
        for address in addresses:
            try:
                self._vendors[address] = known[address] if address in known else self._gpu_vendor(address)
            except SourceError:
                continue
        return {
            address: BusDevice(vendor, link_name(f"{self._folder}/{address}/driver"))
            for address, vendor in self._vendors.items()
            if vendor
        }

    def _gpu_vendor(self, address: str) -> Vendor | None:
        device = f"{self._folder}/{address}"
        vendor_id = read_int(f"{device}/vendor")
        if vendor_id not in VENDORS or read_int(f"{device}/class") >> 8 not in GPU_CLASSES:
            return None
        if vendor_id == 0x1002 and (vendor_id, read_int(f"{device}/device")) in BMC_DISPLAYS:
            return None
        return VENDORS[vendor_id]
