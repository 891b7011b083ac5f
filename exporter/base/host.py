"""Where the exporter runs."""

import os

from exporter.base.units import text


def node_name() -> str:
    """Returns the node's name. The Helm chart passes it in NODE_NAME, because a pod has a host name of its own."""
    return text(os.environ.get("NODE_NAME") or os.uname().nodename)


def is_in_own_image() -> bool:
    """Returns True in the exporter's container image, where no job runs and so none uses the caller's home."""
    return bool(os.environ.get("GPUNODE_IMAGE"))
