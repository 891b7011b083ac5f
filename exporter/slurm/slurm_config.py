"""Reads from Slurm's own configuration files what a Prolog's variables do not say."""

import os
import re
from contextlib import suppress
from pathlib import Path

MAX_INCLUDE_DEPTH = 3
MAX_NAMES = 100_000
DEVICE_FILE = re.compile(r"nvidia[0-9]+|renderD[0-9]+")
# The values of AutoDetect whose numbering the daemon understands; see `owners.ownership.device_places`.
DETECTIONS = ("nvml", "nvidia", "rsmi", "full")
DRM_FOLDER = Path("/sys/class/drm")


def gpu_names(numbers: list[int], slurm_conf: Path, node: str) -> list[str]:
    """Returns a device name that the daemon knows for each number in SLURM_JOB_GPUS.

    A number is a position in Slurm's list of the node's GPUs. With AutoDetect=nvml, rsmi or full, GPU 2 has index 2, or
    on AMD is the third GPU or partition on the PCI bus. With AutoDetect=nvidia it is /dev/nvidia2. Without AutoDetect
    it is the third File in gres.conf. Where gres.conf does not say, `owners.prolog_numbering` decides.
    """
    default_detection, detection, devices = "", "", []
    for line in _lines(slurm_conf.with_name("gres.conf")):
        fields = {key.lower(): value for key, value in re.findall(r'(\w+)\s*=\s*"?([^\s"]*)', line)}
        if fields.keys() == {"autodetect"}:
            default_detection = fields["autodetect"]
        elif "nodename" not in fields or node in expand(fields["nodename"]):
            detection = fields.get("autodetect", detection)
            if fields.get("name", "").lower() == "gpu":
                devices += _devices(fields)
    detection = (detection or default_detection).lower()
    if detection in DETECTIONS:
        return [f"{detection}#{number}" for number in numbers]
    known = dict(enumerate(devices))
    return [known.get(number) or f"any#{number}" for number in numbers]


def runs_prolog_without_a_step(slurm_conf: Path) -> bool:
    """Returns True if PrologFlags has Alloc and not Contain, so that `salloc` can hold GPUs with no cgroup."""
    flags: set[str] = set()
    for line in _lines(slurm_conf):
        if match := re.match(r'prologflags\s*=\s*"?([\w,]*)', line.lower()):
            flags = set(match[1].split(","))
    # DeferBatch and ForceRequeueOnFail imply Alloc. RunInJob and X11 imply Contain.
    has_alloc = bool(flags & {"alloc", "deferbatch", "forcerequeueonfail"})
    return has_alloc and not flags & {"contain", "runinjob", "x11"}


def expand(hostlist: str) -> list[str]:
    """Returns each name of a list such as `gpu[01-03,07],login`. Raises ValueError if it is malformed or too long."""
    names = []
    for item in re.findall(r"(?:\[[^]]*\]|[^,])+", hostlist):
        match = re.fullmatch(r"([^[]*)\[([^]]*)\](.*)", item)
        if match is None:
            names.append(item)
            continue
        prefix, ranges, suffixes = match[1], match[2].split(","), expand(match[3]) or [""]
        for first, _, last in (text.partition("-") for text in ranges):
            numbers = range(int(first), int(last or first) + 1)
            if len(names) + (numbers.stop - numbers.start) * len(suffixes) > MAX_NAMES:
                raise ValueError(f"{hostlist} has more than {MAX_NAMES} names")
            for number in numbers:
                names += [f"{prefix}{number:0{len(first)}}{suffix}" for suffix in suffixes]
    return names


def _devices(fields: dict[str, str]) -> list[str]:
    """Returns the name of each GPU that one line of gres.conf declares, or an empty string for one that has none."""
    if "multiplefiles" not in fields:
        return [_device_name(path) for path in expand(fields.get("file", ""))]
    paths = expand(fields["multiplefiles"])
    # A MIG instance also lists its parent card. Its own file matches no GPU, so the check `owners` reports it.
    names = [Path(path).name for path in paths if "nvidia-cap" in path] or [_device_name(path) for path in paths]
    return [next(filter(None, names), "")]


def _device_name(path: str) -> str:
    """Returns the NVIDIA device file or the render node that a path means, or an empty string."""
    target = Path(os.path.realpath(path)).name
    for name in (target, Path(path).name):
        if DEVICE_FILE.fullmatch(name):
            return name
    if re.fullmatch(r"card[0-9]+", target):
        for render_node in (DRM_FOLDER / target / "device/drm").glob("renderD*"):
            return render_node.name
    return ""


def _lines(path: Path, depth: int = 0) -> list[str]:
    """Returns the lines of a file and of those that it includes, without comments. An unreadable file has none."""
    text, lines = "", []
    with suppress(OSError):
        if path.is_file():
            text = path.read_text(errors="replace")
    for line in re.sub(r"\\[ \t]*\n", "", re.sub(r"#.*", "", text)).splitlines():
        words = line.split()
        if len(words) == 2 and words[0].lower() == "include" and depth < MAX_INCLUDE_DEPTH:
            lines += _lines(path.parent / words[1], depth + 1)
        elif words:
            lines.append(line.strip())
    return lines
