"""Writes the files of a simulated sysfs, safely under a running reader."""

import os
from pathlib import Path


def put(path, content):
    data = content if isinstance(content, bytes) else f"{content}\n".encode()
    if path.is_file() and path.read_bytes() == data:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.new")
    temporary.write_bytes(data)
    temporary.replace(path)


def put_all(folder, **files):
    for name, content in files.items():
        put(folder / name.rstrip("_"), content)


def link(path, target):
    """As in sysfs, the link is relative and ends in the target's name, which libraries parse."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(Path(os.path.relpath(target.parent, path.parent)) / target.name)


def pci_device(sysfs, address, vendor, device_class, driver=None, device="0x0000"):
    folder = sysfs / "devices" / f"pci{address[:7]}" / address
    put_all(folder, vendor=vendor, class_=device_class, device=device)
    bind(sysfs, folder, driver)
    link(sysfs / "bus/pci/devices" / address, folder)
    return folder


def bind(sysfs, folder, driver):
    for entry in sysfs.glob(f"bus/pci/drivers/*/{folder.name}"):
        entry.unlink()
    (folder / "driver").unlink(missing_ok=True)
    if driver:
        link(sysfs / "bus/pci/drivers" / driver / folder.name, folder)
        link(folder / "driver", sysfs / "bus/pci/drivers" / driver)
