"""Allocations from the kubelet's pod-resources socket. Each call connects afresh, so a restart needs no handling."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from exporter.base import units
from exporter.base.records import SourceError
from exporter.config import Config
from exporter.owners.readings import Allocation, Allocations, Owner

METHOD = "/v1.PodResourcesLister/List"
MAX_REPLY_BYTES = 64 << 20
GPU_RESOURCES = ("nvidia.com/", "amd.com/")
# How each DRA driver names a device, and the device file that this means. AMD's gives the card and the render node.
# NVIDIA's gives the minor number (the index before July 2025). Its MIG names give a placement, which is not read.
DRA_NAMES = {
    "gpu.amd.com": (r"gpu-[0-9]+-([0-9]+)", r"renderD\1"),
    "gpu.nvidia.com": (r"gpu-([0-9]+)", r"nvidia\1"),
}
# The fields in use of pkg/apis/podresources/v1/api.proto: name, number, and the message of a list ("" for strings).
MESSAGES: dict[str, list[tuple[str, int, str | None]]] = {
    "Reply": [("pods", 1, "Pod")],
    "Pod": [("name", 1, None), ("namespace", 2, None), ("containers", 3, "Container")],
    "Container": [("name", 1, None), ("devices", 2, "Devices"), ("dynamic", 5, "Dynamic")],
    "Devices": [("resource", 1, None), ("ids", 2, "")],
    "Dynamic": [("claims", 4, "Claim")],
    "Claim": [("driver", 2, None), ("device", 4, None)],
}


class KubeletSource:
    """Asks the kubelet, in a worker, which containers hold which GPUs."""

    def __init__(self, config: Config) -> None:
        self._socket, self._seconds = config.owners.kubelet_socket or "", config.owners.timeout
        self._sysfs = config.sampling.sysfs

    def allocations(self) -> Allocations:
        held = (
            Allocation(
                self._device(device),
                Owner("kubelet", namespace=_text(pod.namespace), pod=_text(pod.name), container=_text(container.name)),
            )
            for pod in self._list().pods
            for container in pod.containers
            for device in _gpu_ids(container)
        )
        return Allocations(tuple(dict.fromkeys(held)))

    def _list(self) -> Any:
        try:
            import grpc

            reply = _reply_class()
        except ImportError:
            raise SourceError("no_library", "install the exporter with its kubelet extra") from None
        # gRPC's own error message does not make these two causes clear.
        if not os.access(self._socket, os.W_OK):
            cause = "permission denied" if os.path.lexists(self._socket) else "it does not exist, or cannot be seen"
            raise SourceError("error", f"{self._socket}: {cause}")
        options = {
            "max_receive_message_length": MAX_REPLY_BYTES,
            "enable_http_proxy": 0,
            "default_authority": "localhost",
        }
        with grpc.insecure_channel(
            f"unix:{self._socket}", [(f"grpc.{key}", value) for key, value in options.items()]
        ) as channel:
            try:
                return channel.unary_unary(METHOD, response_deserializer=reply.FromString)(b"", timeout=self._seconds)
            except grpc.RpcError as error:
                raise SourceError(
                    "error", f"{self._socket}: {error.code().name}: {units.text(error.details() or '')}"
                ) from None

    def _device(self, name: str) -> str:
        """Returns the render node for an AMD partition that is named by its platform device, or else the same name."""
        if xcp := re.fullmatch(r"amdgpu_xcp[_.]([0-9]+)", name):
            nodes = Path(self._sysfs, "devices/platform").glob(f"amdgpu_xcp[_.]{xcp[1]}/drm/renderD*")
            return next((node.name for node in nodes), name)
        return name


def _gpu_ids(container: Any) -> Iterator[str]:
    for devices in container.devices:
        resource = _text(devices.resource)
        # The same vendors also offer network cards.
        if resource.startswith(GPU_RESOURCES) and re.search("gpu|mig|px_nps", resource):
            yield from map(_text, devices.ids)
    for claim in (claim for dynamic in container.dynamic for claim in dynamic.claims):
        if naming := DRA_NAMES.get(_text(claim.driver)):
            pattern, device_file = naming
            match = re.fullmatch(pattern, _text(claim.device))
            yield match.expand(device_file) if match else _text(claim.device)


def _text(value: bytes) -> str:
    return units.printable(value[:253].decode(errors="replace"))


def _reply_class() -> Any:
    """Returns the protobuf class of the kubelet's reply.

    Strings are declared as bytes, so that one name with invalid UTF-8 does not make the complete reply unreadable.
    """
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="podresources.proto", syntax="proto3")
    for name, fields in MESSAGES.items():
        message = file.message_type.add(name=name)
        for field, number, item in fields:
            label = kinds.LABEL_OPTIONAL if item is None else kinds.LABEL_REPEATED
            kind = kinds.TYPE_MESSAGE if item else kinds.TYPE_BYTES
            message.field.add(name=field, number=number, label=label, type=kind, type_name=item or None)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Reply"))
