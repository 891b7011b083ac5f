"""Reads GTT, the system memory that amdgpu maps for a GPU. Both backends take it from sysfs, as AMD SMI does."""

from exporter.base.records import SourceError
from exporter.base.sysfs import read_attribute
from exporter.core.gpu import HostMemory, Memory

MAX_BYTES = 1 << 46


def read_gtt(device: str, vram: Memory | None, *, is_apu: bool) -> HostMemory:
    """Returns a GPU's GTT.

    On an APU, the driver gives compute programs whichever of VRAM and GTT is larger (`apu_prefer_gtt` in amdgpu).
    """
    total = _read_size(f"{device}/mem_info_gtt_total")
    if total == 0:
        raise SourceError("unsupported")
    used = _read_size(f"{device}/mem_info_gtt_used")
    has_more_vram = vram is not None and vram.total_bytes > total
    return HostMemory(total, used, is_primary=is_apu and not has_more_vram)


def _read_size(path: str) -> int:
    text = read_attribute(path).strip()
    if not text.isdigit() or int(text) > MAX_BYTES:
        raise SourceError("garbage", f"{path} holds {text[:40].decode(errors='replace')!r}")
    return int(text)
