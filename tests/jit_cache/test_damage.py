"""Files that a crash left empty, cut short or filled with zeros. tests/agreement runs such cases with real Tritons."""

import json
import os
import struct
import subprocess
import time

import pytest

from exporter.jit_cache.checks import problem_message
from exporter.jit_cache.fixes import ASK_THE_USER, suggestion
from exporter.jit_cache.readings import CacheUser
from exporter.jit_cache.source.damage import MAX_TEXT_BYTES, LoadedFile, is_damaged
from exporter.jit_cache.source.entries import MAX_DAMAGED_FILES_TO_REMOVE
from exporter.jit_cache.source.judge import FILES_READ_BEFORE_A_JOB

ENTRY = f"home/.triton/cache/{'K' * 52}"
INDUCTOR = "tmp/torchinductor_ann"
BUILD = "home/.cache/torch_extensions/py311_cu128/adam"
MODULE = "__triton_launcher.cpython-311-x86_64-linux-gnu.so"
HOUR = 3600


def elf(*, programs_last):
    """Returns an ELF file. A cubin ends with its program headers, and a shared object with its section headers."""
    programs, sections, body = b"\1" * 56 * 2, bytes(64) + b"\1" * 64, b"\2" * 1000
    if programs_last:
        offsets, rest = (64 + len(body) + len(sections), 64 + len(body)), body + sections + programs
    else:
        offsets, rest = (64, 64 + len(programs) + len(body)), programs + body + sections
    return struct.pack("<16sHHIQQQIHHHHHH", b"\x7fELF\2\1\1", 3, 62, 1, 0, *offsets, 0, 64, 56, 2, 64, 2, 1) + rest


CUBIN, SHARED_OBJECT = elf(programs_last=True), elf(programs_last=False)
JSON = json.dumps({"child_paths": {"add.cubin": "/somewhere/add.cubin"}}).encode()
DAMAGES = {
    "emptied": lambda content: b"",
    "cut short": lambda content: content[: len(content) // 2],
    "a byte short": lambda content: content[:-1],
    "filled with zeros": lambda content: bytes(len(content)),
    "ending in zeros": lambda content: content[: len(content) // 2].ljust(len(content), b"\0"),
}
MODULE_DAMAGES = {"cut short", "a byte short", "ending in zeros"}


def write(place, name, content, age_seconds=2 * HOUR):
    path = place.folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    os.utime(path, (time.time() - age_seconds,) * 2)
    return path


def paste_the_fix(place, cache):
    place.shell(suggestion([cache], "empty_entry").splitlines()[0].removeprefix("In a shell:"))


@pytest.mark.parametrize(
    ("kind", "name", "content", "reported"),
    [
        ("triton", f"{ENTRY}/__grp__add.json", JSON, set(DAMAGES)),
        ("triton", f"{ENTRY}/add.json", JSON, set(DAMAGES)),
        ("triton", f"{ENTRY}/add.autotune.json", b'{"configs_timings": [[{}, [Infinity]]]}', set(DAMAGES)),
        ("triton", f"{ENTRY}/add.cubin", CUBIN, set(DAMAGES)),
        ("triton", f"{ENTRY}/add.hsaco", SHARED_OBJECT, set(DAMAGES)),
        ("triton", f"{ENTRY}/{MODULE}", SHARED_OBJECT, MODULE_DAMAGES),
        ("triton", f"{ENTRY}/add.ptx", b".version 8.7\n", set()),
        ("triton", f"{ENTRY}/add.ttgir", b"module {}\n", set()),
        ("triton", f"{ENTRY}/tmp.pid_7_x/add.json", JSON, set()),
        ("inductor", f"{INDUCTOR}/triton/0/{'K' * 52}/__grp__add.json", JSON, set(DAMAGES)),
        ("inductor", f"{INDUCTOR}/triton/0/{'K' * 52}/{MODULE}", SHARED_OBJECT, MODULE_DAMAGES),
        ("inductor", f"{INDUCTOR}/ab/kernel.so", SHARED_OBJECT, set(DAMAGES)),
        ("inductor", f"{INDUCTOR}/ab/graph.py", b"import torch\n", set(DAMAGES) - {"cut short", "a byte short"}),
        ("torch_extensions", f"{BUILD}/adam.so", SHARED_OBJECT, set(DAMAGES)),
        ("flashinfer", "home/.cache/flashinfer/0.7.8/90a/cached_ops/norm/norm.so", SHARED_OBJECT, set(DAMAGES)),
        ("vllm", "home/.cache/vllm/gpu_p2p_access_cache_for_0,1.json", JSON, set(DAMAGES)),
        ("vllm", "home/.cache/vllm/torch_compile_cache/ab/rank_0_0/backbone/vllm_compile_cache.py",
         b"{(None, 0, 'inductor'): {'graph_handle': ('a', 'b')}}", set(DAMAGES)),
        # CuPy checks a hash of each file.
        ("cupy", "home/.cupy/kernel_cache/key.cubin", CUBIN, set()),
    ],
    ids=lambda value: value.rpartition("/")[2] if isinstance(value, str) else "",
)  # fmt: skip
def test_a_damaged_file_is_named_where_its_library_would_fail(place, kind, name, content, reported):
    path = write(place, name, content)
    assert place.judge(kind).status.found == []
    named = set()
    for damage, apply in DAMAGES.items():
        write(place, name, apply(content))
        cache = place.judge(kind)
        if cache.status.found:
            assert str(path) in problem_message([cache], "empty_entry")
            named.add(damage)
    assert named == reported


def test_a_file_that_may_still_be_being_written_is_left_alone_unless_the_node_has_rebooted(place, monkeypatch):
    write(place, f"{ENTRY}/add.json", JSON[:9], age_seconds=300)
    monkeypatch.setattr(time, "clock_gettime", lambda clock: HOUR)
    assert place.judge("triton").status.problems["empty_entry"] is False
    monkeypatch.setattr(time, "clock_gettime", lambda clock: 60)
    assert place.judge("triton").status.found == ["empty_entry"]


def test_the_fix_removes_a_kernels_group_file_too_and_nothing_else(place):
    """Triton 3.5.1 raises KeyError if only the cubin is removed."""
    write(place, f"{ENTRY}/it's $(add).cubin", CUBIN[:100])
    write(place, f"{ENTRY}/__grp__it's $(add).json", JSON)
    kept = write(place, f"{ENTRY}/it's $(add).json", JSON)
    paste_the_fix(place, place.judge("triton"))
    assert list(kept.parent.iterdir()) == [kept]
    assert place.judge("triton").status.problems["empty_entry"] is False


def test_the_fix_for_a_build_removes_ninjas_log_so_that_all_of_it_is_built_again(place):
    write(place, f"{BUILD}/adam.so", b"")
    write(place, f"{BUILD}/.ninja_log", b"# ninja log v5\n")
    kept = write(place, f"{BUILD}/build.ninja", b"")
    paste_the_fix(place, place.judge("torch_extensions"))
    assert list(kept.parent.iterdir()) == [kept]


def test_removal_is_not_offered_where_it_would_fail_or_leave_damage(place):
    write(place, f"{ENTRY}/__grp__add.json", b"")
    place.shell(f"chmod 555 {ENTRY}")
    assert suggestion([place.judge("triton")], "empty_entry") == ASK_THE_USER
    place.shell(f"chmod 755 {ENTRY}")
    for number in range(MAX_DAMAGED_FILES_TO_REMOVE):
        write(place, f"{ENTRY}/{number}.json", b"")
    cache = place.judge("triton")
    assert cache.files_to_remove == ()
    assert problem_message([cache], "empty_entry").endswith(f" and {MAX_DAMAGED_FILES_TO_REMOVE - 2} more")


def test_before_a_job_only_the_newest_files_are_read(place):
    for number in range(FILES_READ_BEFORE_A_JOB):
        write(place, f"{ENTRY}/{number}.json", JSON, age_seconds=5 * HOUR)
    write(place, f"{ENTRY}/add.json", JSON[:9], age_seconds=9 * HOUR)
    assert place.judge("triton").status.found == ["empty_entry"]
    place.cache_user = CacheUser("self", about_to_use=True)
    assert "empty_entry" not in place.judge("triton").status.problems
    for content, age_seconds in ((b"", 9 * HOUR), (JSON[:9], HOUR)):
        write(place, f"{ENTRY}/add.json", content, age_seconds)
        assert place.judge("triton").status.found == ["empty_entry"]


@pytest.fixture
def before_a_job(place, monkeypatch):
    """Judges as `exec` does, with a limit of three entries in a level."""
    monkeypatch.setattr("exporter.jit_cache.source.judge.ENTRIES_IN_A_LEVEL_BEFORE_A_JOB", 3)
    place.cache_user = CacheUser("self", about_to_use=True)


@pytest.mark.usefixtures("before_a_job")
@pytest.mark.parametrize(
    ("kind", "path"),
    [
        ("triton", "home/.triton/cache/{:064x}/add.json"),
        ("triton", ENTRY + "/{}.json"),
        ("inductor", INDUCTOR + "/triton/0/{}/add.json"),
        ("flashinfer", "home/.cache/flashinfer/{}/90/cached_ops/norm/norm.so"),
    ],
)
def test_before_a_job_a_large_cache_of_any_shape_is_sampled_down_to_its_files(place, kind, path):
    for number in range(10):
        write(place, path.format(number), b"")
    assert len(place.judge(kind).files_to_remove) == 3
    place.cache_user = CacheUser("self")
    assert len(place.judge(kind).files_to_remove) == 10


@pytest.mark.usefixtures("before_a_job")
def test_before_a_job_a_sample_shows_a_fault_but_never_its_absence(place):
    for number in range(10):
        write(place, f"home/.triton/cache/{number:064x}/add.json", JSON)
    assert "empty_entry" not in place.judge("triton").status.problems
    place.shell("chmod 0 home/.triton/cache/*/add.json")
    assert place.judge("triton").status.found == ["unwritable"]


@pytest.mark.usefixtures("before_a_job")
def test_before_a_job_every_builds_lock_is_found_however_many_files_the_builds_have(place):
    for build in "abc":
        for number in range(5):
            write(place, f"{BUILD}_{build}/{number}.cpp", b"")
        write(place, f"{BUILD}_{build}/lock", b"").chmod(0o755)
    assert len(place.judge("torch_extensions").stale_locks) == 3


def test_reading_is_bounded_follows_no_link_and_leaves_no_trace(place):
    write(place, f"{ENTRY}/long.json", b'{"a": "' + b"x" * MAX_TEXT_BYTES + b'"}')
    write(place, f"{ENTRY}/other_format.hsaco", b"__CLANG_OFFLOAD_BUNDLE__" + bytes(100))
    sound = write(place, f"{ENTRY}/add.json", JSON)
    write(place, "outside", b"")
    place.shell(f"cd {ENTRY}; ln -s {place.folder}/outside link.json; mkfifo pipe.json; touch -hd 2020-1-1 link* pipe*")
    accessed = sound.stat().st_atime_ns
    assert place.judge("triton").status.problems["empty_entry"] is False
    assert sound.stat().st_atime_ns == accessed


@pytest.mark.parametrize("content", [b"[" * 100_000, b"\xff{"], ids=["deep", "not text"])
def test_json_that_breaks_the_parser_is_damaged(place, content):
    write(place, f"{ENTRY}/add.json", content)
    assert place.judge("triton").status.found == ["empty_entry"]


@pytest.mark.parametrize("replace", ["mkfifo new", "ln -s other new", "echo { >new"])
def test_a_file_that_was_replaced_after_it_was_listed_is_not_read(place, replace):
    path = write(place, "add.json", JSON[:9])
    write(place, "other", JSON[:9])
    listed = LoadedFile(str(path), "json", 9, path.stat().st_mtime_ns)
    subprocess.run(f"{replace}; mv new add.json", shell=True, cwd=place.folder, check=True)
    assert not is_damaged(listed)
