"""Nodes whose AMD GPUs use the host's memory."""

import shutil

from tests.rigs.amd.node import AmdNode
from tests.rigs.amd.tables import table
from tests.rigs.files import put, put_all

MIB, GIB = 1 << 20, 1 << 30


class StrixHaloNode(AmdNode):
    """A Ryzen AI Max+ 395 with 128 GB and a model loaded.

    The sizes of VRAM and GTT are those reported in corecoding/Vitals#515 and defilantech/LLMKube#1188. The host's
    available memory and the sensors are made up. With `cards`, that many MI300X stay beside it.
    """

    def __init__(self, folder, cards=0, gfx_target_version=110501):
        super().__init__(folder)
        self.apu = self.addresses[0]
        for address in self.addresses[1 + cards :]:
            self.remove(address)
        self.set_chip(self.apu, "0x1586", gfx_target_version)
        device = self.device(self.apu)
        shutil.rmtree(device / "ras")
        for path in [*device.glob("xgmi_*"), *device.glob("current_*_partition")]:
            path.unlink()
        put(device / "gpu_metrics", table("3.0", {}))
        put(device / "product_name", "Radeon 8060S Graphics")
        put_all(device, mem_info_vram_total=512 * MIB, mem_info_vram_used=455 * MIB)
        put_all(device, mem_info_gtt_total=124 * GIB, mem_info_gtt_used=63 * GIB)
        self.set_memory(total=125 * GIB, available=55 * GIB)


class Mi300aNode(AmdNode):
    """Four MI300A with 128 GiB each, all of which is the host's memory.

    amdgpu gives this chip no VRAM (`is_app_apu` in `gmc_v9_0.c`), and each GPU's GTT is the limit for the whole host.
    """

    def __init__(self, folder):
        super().__init__(folder)
        for address in self.addresses[4:]:
            self.remove(address)
        self.apus = self.addresses[:4]
        for address in self.apus:
            self.set_chip(address, "0x74a0", 90402)
            device = self.device(address)
            put_all(device, product_name="AMD Instinct MI300A", mem_info_vram_total=0, mem_info_vram_used=0)
            put_all(device, mem_info_gtt_total=480 * GIB, mem_info_gtt_used=10 * GIB)
        self.set_memory(total=502 * GIB, available=450 * GIB)
