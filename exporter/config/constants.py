"""The defaults and limits that the flags share with the config file and the control socket. It imports no schema."""

from typing import Literal

DEFAULT_PORT = 19835
DEFAULT_CONTROL_SOCKET = "/run/gpunode-exporter/control.sock"
LogLevel = Literal["debug", "info", "warn", "error"]
LogFormat = Literal["console", "json"]
LONGEST_PAUSE_SECONDS = 86400
LONGEST_NOTE = 1000
LONGEST_NAME = 200
