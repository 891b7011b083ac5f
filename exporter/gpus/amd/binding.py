"""Finds AMD SMI, and imports the binding that belongs to it.

The binding declares the library's structs by size and offset. Paired with another version it returns wrong numbers or
corrupts the heap, so the versions are compared before it is imported.
"""

import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

from exporter.base.records import SourceError
from exporter.base.sysfs import loaded_libraries, optional_text
from exporter.base.versions import dotted, version_in
from exporter.core.gpu import Driver

LIBRARY_PATTERNS = ("lib/libamd_smi.so*", "lib64/libamd_smi.so*", "lib/*-linux-gnu/libamd_smi.so*")
# Libraries, and the bindings shipped with them, count from 23. PyPI's bindings carry the ROCm version.
FIRST_LIBRARY_MAJOR = 23
OLDEST_LIBRARY = (24, 6)  # ROCm 6.2


def load_binding(configured_prefix: str | None) -> tuple[ModuleType, Driver]:
    """Returns the imported `amdsmi` module and its versions, from the first ROCm installation that has a matching one.

    It searches `configured_prefix`, or else $ROCM_PATH, $ROCM_HOME, /opt/rocm, /opt/rocm-* and /usr.
    """
    prefixes = [Path(configured_prefix)] if configured_prefix else _usual_prefixes()
    errors = []
    for prefix in prefixes:
        if library := _library_in(prefix):
            try:
                package = _matching_binding(prefix, library)
            except SourceError as error:
                errors.append(error)
                continue
            return _import(prefix, library, package), Driver(
                library_version=dotted(version_in(library.name)),
                library_path=str(library),
                binding_version=dotted(_binding_version(package)),
                binding_path=str(package),
            )
    raise errors[0] if errors else SourceError("no_library", f"no libamd_smi.so under {', '.join(map(str, prefixes))}")


def _usual_prefixes() -> list[Path]:
    from_environment = [Path(path) for name in ("ROCM_PATH", "ROCM_HOME") if (path := os.environ.get(name))]
    newest_first = sorted(Path("/opt").glob("rocm-*"), key=lambda path: version_in(path.name), reverse=True)
    return [*from_environment, Path("/opt/rocm"), *newest_first, Path("/usr")]


def _library_in(prefix: Path) -> Path | None:
    found = (path for pattern in LIBRARY_PATTERNS for path in sorted(prefix.glob(pattern)))
    return next((path.resolve() for path in found if path.is_file()), None)


def _matching_binding(prefix: Path, library: Path) -> Path:
    """Returns the folder of a binding whose version matches the library, or raises SourceError.

    The binding that ships beside the library is tried first. PyPI's must have exactly the installation's ROCm version.
    """
    library_version = version_in(library.name)
    if () < library_version < OLDEST_LIBRARY:
        raise SourceError("no_library", f"{library} is older than ROCm 6.2")
    shipped = prefix / "share/amd_smi/amdsmi"
    installed = importlib.util.find_spec("amdsmi")
    packages = [shipped] if (shipped / "__init__.py").is_file() else []
    if installed and installed.origin:
        packages.append(Path(installed.origin).parent)
    if not packages:
        raise SourceError("no_library", f"{library} has no binding in {shipped}")
    rocm_version = version_in(optional_text(f"{prefix}/.info/version"))
    for package in packages:
        version = _binding_version(package)
        if version >= (FIRST_LIBRARY_MAJOR,) and library_version:
            # ROCm 6.3 ships binding 24.7.1 with library 24.7.2.
            matches = version[:2] == library_version[:2]
        elif version and rocm_version and version < (FIRST_LIBRARY_MAJOR,):
            matches = version[:3] == rocm_version[:3]
        else:
            matches = package == shipped and not (version and library_version)
        if matches:
            return package
    found = ", ".join(f"{dotted(_binding_version(package)) or 'unknown'} in {package}" for package in packages)
    raise SourceError("version_mismatch", f"no binding matches {library}; found {found}", "exporter")


def _import(prefix: Path, library: Path, package: Path) -> ModuleType:
    # Bindings up to ROCm 6.3 read ROCM_PATH, those of 6.4 to 7.x read ROCM_HOME, and later ones AMDSMI_LIB_OVERRIDE.
    os.environ.update(ROCM_PATH=str(prefix), ROCM_HOME=str(prefix), AMDSMI_LIB_OVERRIDE=str(library))
    spec = importlib.util.spec_from_file_location("amdsmi", package / "__init__.py")
    assert spec
    assert spec.loader
    sys.modules["amdsmi"] = amdsmi = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(amdsmi)
    except Exception as error:  # noqa: BLE001 - KeyError for a library that will not load, AttributeError for a symbol
        raise SourceError("version_mismatch", f"{package} cannot use {library}: {error!r}", "exporter") from None
    for other in loaded_libraries("libamd_smi"):
        if Path(other) != library and Path(other).parent != package.resolve():
            raise SourceError("version_mismatch", f"{package} loaded {other} in place of {library}", "exporter")
    return amdsmi


def _binding_version(package: Path) -> tuple[int, ...]:
    return version_in(optional_text(f"{package}/_version.py").partition("__version__")[2])
