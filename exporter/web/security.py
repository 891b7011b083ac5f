"""Loads the TLS and password settings of `--web.config.file`, and reloads them when their files change."""

import ctypes
import os
import ssl
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import structlog

from exporter.base.privileges import LIBC
from exporter.config import ConfigError
from exporter.config.load import load
from exporter.config.web_config import Tls, WebConfig

CHECK_SECONDS = 1.0
MFD_CLOEXEC = 1
VERSIONS = {"TLS12": ssl.TLSVersion.TLSv1_2, "TLS13": ssl.TLSVersion.TLSv1_3}
VERIFY_MODES = {
    "NoClientCert": ssl.CERT_NONE,
    "VerifyClientCertIfGiven": ssl.CERT_OPTIONAL,
    "RequireAndVerifyClientCert": ssl.CERT_REQUIRED,
}


class Security:
    """Holds the TLS context and the passwords. A bad change to their files is logged, and the old ones stay."""

    def __init__(self, path: Path | None) -> None:
        self.settings = WebConfig()
        self.context: ssl.SSLContext | None = None
        self._path = path
        self._checked_at = time.monotonic()
        if path:
            self.settings, self.context = _read(path)
        self._stamp = self._take_stamp()

    def refresh(self) -> None:
        """Reloads the settings if one of their files has changed. It looks at most once in CHECK_SECONDS."""
        if self._path is None or time.monotonic() - self._checked_at < CHECK_SECONDS:
            return
        self._checked_at, stamp_before, self._stamp = time.monotonic(), self._stamp, self._take_stamp()
        if self._stamp == stamp_before:
            return
        try:
            settings, context = _read(self._path)
            # The file may have been read while half-written, which must not turn a protection off.
            guards = zip(_guards(self.settings), _guards(settings), strict=True)
            if any(before and not after for before, after in guards):
                raise ConfigError(f"{self._path}: turning off TLS, client certificates or passwords needs a restart")
        except ConfigError as error:
            structlog.get_logger().error("web config not reloaded; the old one stays in effect", error=str(error))
        else:
            self.settings, self.context = settings, context
            structlog.get_logger().info("web config reloaded")

    def _take_stamp(self) -> list[object]:
        """Returns a value that changes whenever the web config file or one of its certificate files does."""
        tls = self.settings.tls_server_config
        names = (tls.cert_file, tls.key_file, tls.client_ca_file) if tls else ()
        paths = [self._path, *(self._path.parent / name for name in names if name)] if self._path else []
        stamp: list[object] = []
        for path in paths:
            if os.access(path, os.F_OK):
                status = path.stat()
                stamp.append((status.st_ino, status.st_ctime_ns, status.st_size))
        return stamp


def _guards(settings: WebConfig) -> tuple[object, ...]:
    """Returns a value for each of TLS, client certificates and passwords, which is true if that protection is on."""
    tls = settings.tls_server_config
    return tls, tls and tls.client_auth_type == "RequireAndVerifyClientCert", settings.basic_auth_users


def _read(path: Path) -> tuple[WebConfig, ssl.SSLContext | None]:
    settings = load(path, WebConfig)
    try:
        return settings, _context(settings.tls_server_config, path.parent) if settings.tls_server_config else None
    except ssl.SSLError as error:
        raise ConfigError(
            f"{path}: the certificate, key or CA cannot be used: {error.reason or 'it is not PEM'}"
        ) from None
    except OSError as error:
        raise ConfigError(f"{path}: cannot read {error.filename}: {error.strerror}") from None


def _context(tls: Tls, folder: Path) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version, context.maximum_version = VERSIONS[tls.min_version], VERSIONS[tls.max_version]
    context.verify_mode = VERIFY_MODES[tls.client_auth_type]
    with ExitStack() as files:

        def as_file(text: str, name: str) -> str:
            return files.enter_context(_in_memory(text.encode() or (folder / name).read_bytes()))

        # An empty password, so that an encrypted key fails and does not prompt.
        context.load_cert_chain(as_file(tls.cert, tls.cert_file), as_file(tls.key, tls.key_file), password="")
        if context.verify_mode != ssl.CERT_NONE:
            context.load_verify_locations(as_file(tls.client_ca, tls.client_ca_file))
    return context


@contextmanager
def _in_memory(content: bytes) -> Iterator[str]:
    """Yields the path of an in-memory file with this content, because `ssl` loads a key only from a path."""
    # conda-forge's Python, which the .deb and the .rpm include, is built without os.memfd_create.
    descriptor = LIBC.memfd_create(b"pem", MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), "a copy in memory")
    with os.fdopen(descriptor, "wb", buffering=0) as file:
        file.write(content)
        yield f"/proc/self/fd/{file.fileno()}"
