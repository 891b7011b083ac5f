"""Each library's rules, judged in this process on real files. tests/agreement holds them against the libraries."""

import os
import re

import pytest

from exporter.base.records import SourceError
from exporter.config import Config
from exporter.jit_cache.checks import PROBLEMS, problem_message
from exporter.jit_cache.fixes import suggestion
from exporter.jit_cache.kinds import KINDS
from exporter.jit_cache.source.private import PrivateFolderSource
from tests.jit_cache.place import without_privilege
from tests.rigs.namespace import require_root

CUDA = "home/.nv/ComputeCache"
TRITON = "home/.triton/cache"
KEY = "K" * 52
ENTRY = f"{TRITON}/{KEY}"
INDUCTOR = "tmp/torchinductor_ann"
BUILD = "home/.cache/torch_extensions/py311_cu128/fused_adam"


def test_where_each_library_looks(place):
    place.shell("mkdir -m 555 closed")
    rows = [
        ("torch_extensions", {}, "home/.cache/torch_extensions"),
        ("torch_extensions", {"XDG_CACHE_HOME": "@/xdg"}, "xdg/torch_extensions"),
        ("torch_extensions", {"XDG_CACHE_HOME": ""}, "work/torch_extensions"),
        ("torch_extensions", {"TORCH_EXTENSIONS_DIR": "@/own", "XDG_CACHE_HOME": "@/xdg"}, "own"),
        ("triton", {"HOME": None}, "passwd-home/.triton/cache"),
        ("triton", {"TRITON_HOME": ""}, "work/.triton/cache"),
        ("triton", {"TRITON_CACHE_DIR": "~/tc"}, "work/~/tc"),
        ("vllm", {"VLLM_CACHE_ROOT": "~/vc"}, "home/vc"),
        ("vllm", {"VLLM_CACHE_ROOT": "~ann/vc"}, "home/vc"),
        ("vllm", {"XDG_CACHE_HOME": "~/xdg"}, "home/xdg/vllm"),
        ("vllm", {"VLLM_CACHE_ROOT": ""}, "work"),
        ("flashinfer", {"FLASHINFER_WORKSPACE_BASE": "", "XDG_CACHE_HOME": "@/xdg"}, "work/.cache/flashinfer"),
        ("inductor", {"TORCHINDUCTOR_CACHE_DIR": ""}, "work"),
        ("inductor", {"USERNAME": "corp\\bo"}, "tmp/torchinductor_corp_bo"),
        ("inductor", {"TMPDIR": "@/closed", "TEMP": "@/gone", "TMP": "@/home"}, "home/torchinductor_ann"),
        ("inductor_headers", {"TORCHINDUCTOR_CACHE_DIR": "@/own"}, f"{INDUCTOR}/precompiled_headers"),
        ("miopen", {"MIOPEN_CUSTOM_CACHE_DIR": "~/mc"}, "home/mc"),
        ("miopen", {"MIOPEN_CUSTOM_CACHE_DIR": "", "HOME": "/"}, "tmp/.cache/miopen"),
        ("miopen_db", {"XDG_CONFIG_HOME": "@/xdg"}, "home/.config/miopen"),
        ("miopen_db", {"HOME": None}, "tmp/.config/miopen"),
        ("miopen_db", {"MIOPEN_USER_DB_PATH": "~/db"}, "home/db"),
    ]
    for kind, variables, path in rows:
        cache = place.judge(kind, **variables)
        assert (cache.path, cache.status.found) == (f"{place.folder}/{path}", []), (kind, variables)


@pytest.mark.parametrize(
    ("kind", "name", "off", "on"),
    [
        ("cuda", "CUDA_CACHE_DISABLE", ["1"], ["0", ""]),
        ("triton", "TRITON_ALWAYS_COMPILE", ["1", "TRUE", "on", "y", "yes"], ["0", "2", ""]),
        ("inductor", "TORCH_COMPILE_FORCE_DISABLE_CACHES", ["1", "false"], ["0", ""]),
        ("inductor", "TORCHINDUCTOR_FORCE_DISABLE_CACHES", ["1", "2"], ["0", ""]),
        ("inductor", "TORCHINDUCTOR_FX_GRAPH_CACHE", ["0", ""], ["1"]),
        ("inductor", "TORCHINDUCTOR_FX_GRAPH_CACHE_DEFAULT", ["0"], ["1"]),
        ("vllm", "VLLM_DISABLE_COMPILE_CACHE", ["1", "2"], ["0"]),
        ("cupy", "CUPY_CACHE_IN_MEMORY", ["1", "01"], ["0", "2", "true", ""]),
        ("miopen", "MIOPEN_DISABLE_CACHE", ["1", "True", "ON", "yes", "enable", "Enabled"], ["0", "off"]),
        ("comgr", "AMD_COMGR_CACHE", ["0"], ["1", "false", ""]),
        ("rocfft", "ROCFFT_RTC_CACHE_READ_DISABLE", ["1", "0"], [""]),
    ],
)
def test_each_library_reads_its_switch_in_its_own_way(place, kind, name, off, on):
    for value in off:
        cache = place.judge(kind, **{name: value})
        assert (cache.status.found, cache.in_use) == (["disabled"], True), value
        assert suggestion([cache], "disabled").splitlines()[0].endswith(f" unset {name}")
    for value in on:
        assert place.judge(kind, **{name: value}).status.found == [], value


def test_the_first_of_pytorchs_two_switches_decides_and_turns_vllm_off_too(place):
    first, second = "TORCHINDUCTOR_FORCE_DISABLE_CACHES", "TORCH_COMPILE_FORCE_DISABLE_CACHES"
    assert place.judge("inductor", **{first: "0", second: "1"}).status.found == []
    assert f"unset {first} {second}\n" in suggestion([place.judge("inductor", **{first: "1", second: "1"})], "disabled")
    vllm = place.judge("vllm", **{second: "1"})
    assert (vllm.status.found, vllm.in_use) == (["disabled"], False)


def test_variables_that_stop_a_library(place):
    for kind, variables, problem in [
        ("triton", {"TRITON_CACHE_DIR": ""}, "no_path"),
        ("cupy", {"CUPY_CACHE_DIR": ""}, "no_path"),
        ("vllm", {"VLLM_DISABLE_COMPILE_CACHE": "true"}, "switch_invalid"),
    ]:
        cache = place.judge(kind, **variables)
        assert (cache.status.found, PROBLEMS[problem].status, cache.in_use) == ([problem], "error", True)
        assert next(iter(variables)) in problem_message([cache], problem)


def test_triton_writes_to_its_cache_even_when_it_is_off(place):
    place.shell("chmod 555 home")
    assert place.judge("triton", TRITON_ALWAYS_COMPILE="1").status.found == ["disabled", "unwritable"]
    assert place.judge("cuda", CUDA_CACHE_DISABLE="1").status.found == ["disabled"]


def test_cudas_settings(place):
    for variables, expected, limit in [
        ({"CUDA_CACHE_DISABLE": "1", "HOME": ""}, ["disabled"], 1 << 30),
        ({"CUDA_CACHE_DISABLE": "0", "CUDA_CACHE_PATH": "", "CUDA_CACHE_MAXSIZE": ""}, [], 1 << 30),
        ({"HOME": ""}, ["no_path"], 1 << 30),
        ({"CUDA_CACHE_MAXSIZE": str((64 << 20) - 1)}, ["maxsize_too_small"], (64 << 20) - 1),
        ({"CUDA_CACHE_MAXSIZE": str(8 << 30)}, [], 4 << 30),
        *(({"CUDA_CACHE_MAXSIZE": text}, ["maxsize_invalid"], None) for text in ("1G", "-1", "0x40000000", "１２")),  # noqa: RUF001
    ]:
        status = place.judge("cuda", **variables).status
        assert (status.found, status.limit_bytes) == (expected, limit), variables


def file(path, mode):
    return f"mkdir -p $(dirname {path}); touch {path}; chmod {mode} {path}"


def left_empty(path):
    return f"{file(path, 644)}; touch -d '2 days ago' {path}"


def closed_entry(path):
    return f"{file(path, 444)}; chmod 555 $(dirname {path})"


@pytest.mark.parametrize(
    ("kind", "setup", "problem", "cause"),
    [
        ("cuda", "chmod 555 home", "unwritable", f"/home is not writable (owner uid {os.geteuid()}, mode 0555)"),
        ("cuda", "touch home/.nv", "unwritable", "is not a folder"),
        ("cuda", "ln -s gone home/.nv", "unwritable", "symlink that leads nowhere"),
        ("cuda", f"mkdir -p -m 500 {CUDA}/f", "unwritable", f"{CUDA}/f is not writable"),
        ("cuda", f"mkdir -p -m 500 {CUDA}/f/3", "unwritable", f"{CUDA}/f/3 is not writable"),
        ("cuda", file(f"{CUDA}/index", 400), "index_unwritable", "mode 0400"),
        ("cuda", f"mkdir -p {CUDA}; mkfifo {CUDA}/index", "index_unwritable", "not a regular file"),
        ("inductor", f"mkdir -p -m 555 {INDUCTOR}/locks", "unwritable", "/locks is not writable"),
        ("inductor", f"mkdir -p -m 555 {INDUCTOR}/fxgraph/ab", "unwritable", "/fxgraph/ab is not writable"),
        ("inductor", file(f"{INDUCTOR}/locks/key.lock", 444), "unwritable", "key.lock is not writable"),
        ("inductor", f"mkdir -p -m 000 {INDUCTOR}/triton/0/{KEY}", "unwritable", f"/{KEY} is not writable"),
        ("inductor", f"{file(f'{INDUCTOR}/ab/kernel.so', 444)}; chmod 555 {INDUCTOR}/ab", "unwritable", "/ab is not"),
        ("inductor", left_empty(f"{INDUCTOR}/ab/kernel.so"), "empty_entry", "ab/kernel.so"),
        ("inductor", left_empty(f"{INDUCTOR}/ab/graph.py"), "empty_entry", "ab/graph.py"),
        ("miopen_db", "mkdir -p -m 555 home/.config/miopen/miopen-lockfiles", "unwritable", "/miopen-lockfiles is"),
        ("triton", left_empty(f"{ENTRY}/_add.json"), "empty_entry", "_add.json"),
        ("torch_extensions", left_empty(f"{BUILD}/fused_adam.so"), "empty_entry", "fused_adam.so"),
        ("flashinfer", file("home/.cache/flashinfer/0.7.8/90a/cached_ops/tmp/a.lock", 444), "unwritable", "a.lock"),
        ("inductor_headers", f"mkdir -m 555 {INDUCTOR}", "unwritable", "torchinductor_ann is not writable"),
        ("triton", f"mkdir -p -m 100 {ENTRY}", "unwritable", f"/{KEY} is not writable"),
        ("triton", f"{file(f'{ENTRY}/add.ttir', 444)}; chmod 555 {ENTRY}", "unwritable", f"/{KEY} is not"),
        ("triton", file(f"{ENTRY}/launcher.so", 0), "unwritable", "launcher.so is not readable"),
        ("torch_extensions", f"mkdir -p -m 555 {BUILD}", "unwritable", "fused_adam is not writable"),
        ("torch_extensions", file(f"{BUILD}/lock", 444), "unwritable", "/lock is not writable"),
        ("vllm", "mkdir -p -m 555 home/.cache/vllm/torch_compile_cache/key/rank_0_0", "unwritable", "rank_0_0"),
        ("flashinfer", file("home/.cache/flashinfer/0.7.8/90a/flashinfer_jit.log", 444), "unwritable", "jit.log"),
        ("cupy", file("home/.cupy/kernel_cache/key.cubin", 0), "unwritable", "key.cubin is not readable"),
        ("miopen", file("home/.cache/miopen/3.5.0/gfx942.ukdb", 444), "unwritable", "gfx942.ukdb is not writable"),
        ("miopen_db", "mkdir -p -m 555 home/.config/miopen", "unwritable", "/.config/miopen is not writable"),
        ("comgr", file("home/.cache/comgr/llvmcache-key", 0), "unwritable", "llvmcache-key is not readable"),
        ("rocfft", ":", "unwritable", "/fft does not exist"),
        ("rocfft", f"{file('fft/kernels.db', 644)}; chmod 555 fft", "unwritable", "/fft is not writable"),
    ],
)
def test_what_a_library_could_not_use_is_named(place, kind, setup, problem, cause):
    place.shell(setup)
    cache = place.judge(kind, ROCFFT_RTC_CACHE_PATH="@/fft/kernels.db")
    assert cache.status.found == [problem]
    assert cause in problem_message([cache], problem)


@pytest.mark.parametrize(
    ("kind", "setup"),
    [
        ("triton", f"{file(f'{ENTRY}/__grp__add.json', 444)}; chmod 555 {ENTRY}"),
        ("triton", f"{file(f'{ENTRY}/launcher.so', 444)}; chmod 555 {ENTRY}"),
        ("triton", f"mkdir -p -m 500 {TRITON}/lost+found {ENTRY}/tmp.pid_7_x; ln -s /root {TRITON}/link"),
        ("inductor", file(f"{INDUCTOR}/ab/kernel.so", 444)),
        ("inductor", f"{file(f'{INDUCTOR}/ab/lock', 755)}; touch -d '2 days ago' {INDUCTOR}/ab/lock"),
        ("inductor", closed_entry(f"{INDUCTOR}/aotautograd/akey/hash")),
        ("inductor", closed_entry(f"{INDUCTOR}/fxgraph/ab/fkey/hash")),
        ("inductor", closed_entry(f"{INDUCTOR}/triton/0/{KEY}/__grp__add.json")),
        ("inductor", f"mkdir -p -m 555 {INDUCTOR}/precompiled_headers"),
        # A link that is under way.
        ("torch_extensions", file(f"{BUILD}/fused_adam.so", 755)),
        ("torch_extensions", f"{file(f'{BUILD}/lock', 755)}; echo ls >{BUILD}/lock; touch -d 2020-1-1 {BUILD}/lock"),
        # A build that is running, and what PyTorch 2.14 leaves after a healthy one.
        ("torch_extensions", f"{file(f'{BUILD}/lock', 755)}; touch -d '50 minutes ago' {BUILD}/lock"),
        ("torch_extensions", f"{file(f'{BUILD}/lock', 644)}; touch -d '2 days ago' {BUILD}/lock"),
    ],
)
def test_what_a_library_can_use_is_no_problem(place, kind, setup):
    place.shell(setup)
    status = place.judge(kind).status
    assert (status.exists, status.found) == (True, [])


@pytest.mark.parametrize("kind", sorted(set(KINDS) - {"inductor_headers", "rocfft"}))
def test_other_programs_files_are_no_problem_for_a_cache_that_is_tmp_itself(place, kind):
    place.shell("chmod 1777 tmp; mkdir -m 000 tmp/systemd-private-1; mkdir -m 555 tmp/hsperfdata_root")
    place.shell(file("tmp/krb5cc_7", 0))
    assert place.judge(kind, **{KINDS[kind].variable: "@/tmp"}).status.found == []


@pytest.mark.parametrize("version", ["py311_cpu", "py313t_cu128", "py312_rocm6241133-dd7f95766"])
@pytest.mark.parametrize("mode", [755, 1777])
def test_the_builds_of_every_pytorch_are_judged(place, version, mode):
    top = "home/.cache/torch_extensions"
    place.shell(f"mkdir -p -m 555 {top}/{version}/fused_adam; chmod {mode} {top}")
    assert place.judge("torch_extensions").status.found == ["unwritable"]


def test_a_build_among_other_programs_files_is_still_judged(place):
    place.shell(f"chmod 1777 tmp; {closed_entry('tmp/fused_adam/build.ninja')}")
    assert place.judge("torch_extensions", TORCH_EXTENSIONS_DIR="@/tmp").status.found == ["unwritable"]


@pytest.mark.parametrize(
    ("kind", "bad", "good"),
    [
        ("triton", "\udcff", " '\"\\$:|\né"),
        ("inductor", " \t'\"\\", "$:é"),
        ("torch_extensions", "$:|", " '\"\\#(é"),
        ("flashinfer", " $:|", "é"),
    ],
)
def test_a_path_that_breaks_a_librarys_builds_is_named_and_is_not_offered(place, kind, bad, good):
    variable, find = KINDS[kind].variable, PrivateFolderSource(Config()).find
    for characters in (*bad, good):
        (place.folder / characters).mkdir()
    assert place.judge(kind, **{variable: f"@/{good}"}).status.found == []
    assert find(kind, f"{place.folder}/{good}", False)
    for character in bad:
        assert place.judge(kind, **{variable: f"@/{character}"}).status.found == ["bad_path"]
        with pytest.raises(SourceError) as refusal:
            find(kind, f"{place.folder}/{character}", False)
        assert "in its path" in refusal.value.failure.detail


@pytest.mark.parametrize(
    ("build", "variables"), [(BUILD, {}), ("ann's `ext`\x1b/op", {"TORCH_EXTENSIONS_DIR": "@/ann's `ext`\x1b"})]
)
def test_a_stale_lock_is_left_alone_and_the_suggestion_removes_it(place, build, variables):
    lock = place.folder / build / "lock"
    lock.parent.mkdir(parents=True)
    lock.touch(0o755)
    os.utime(lock, (0, lock.stat().st_mtime - 2 * 3600))
    cache = place.judge("torch_extensions", **variables)
    assert (cache.status.found, lock.exists()) == (["stale_lock"], True)
    line = suggestion([cache], "stale_lock").splitlines()[0]
    assert line.isprintable()
    place.shell(line.removeprefix("In a shell:"))
    assert place.judge("torch_extensions", **variables).status.problems["stale_lock"] is False


def test_miopen_leaves_a_default_folder_on_some_network_filesystems(place):
    place.mount("home", "nfs4")
    for kind, path in (("miopen", "tmp/.cache/miopen"), ("miopen_db", "tmp/.config/miopen")):
        cache = place.judge(kind)
        assert (cache.path, cache.status.found) == (f"{place.folder}/{path}", [])
    assert place.judge("miopen", MIOPEN_CUSTOM_CACHE_DIR="~/own").status.found == ["network_filesystem"]
    place.mount("home", "gpfs")
    assert place.judge("miopen").status.found == ["network_filesystem"]


def test_a_network_filesystem_is_not_walked_even_inside_a_local_cache(place):
    place.shell(f"{file(f'{ENTRY}/launcher.so', 0)}; echo >{TRITON}/local")
    place.mount(f"{ENTRY}", "lustre")
    status = place.judge("triton").status
    assert (status.found, status.entries) == ([], 1)
    place.mount("home", "lustre")
    status = place.judge("triton").status
    assert (status.found, status.entries) == (["network_filesystem"], None)


def test_past_the_limits_a_cache_has_no_size_and_no_verdict_on_its_locks(place):
    place.shell(f"mkdir -p {BUILD}; cd {BUILD}; seq 100 | xargs touch")
    status = place.judge("torch_extensions").status
    assert (status.entries, status.problems["stale_lock"]) == (100, False)
    for limit in ({"max_entries": 50}, {"max_walk_time": 1e-9}):
        place.limits = limit
        status = place.judge("torch_extensions").status
        assert (status.entries, status.found, "stale_lock" in status.problems) == (None, [], False)


@pytest.mark.parametrize(
    ("setup", "objection"),
    [
        ("mkdir -m 700 real; ln -s real $private", "is not a real folder"),
        ("mkdir -m 750 $private", "is open to other users"),
        ("mkdir -m 700 $private; chown 4242 $private", "belongs to another user"),
        ("chmod 777 .", "could be swapped by other users"),
        ("chmod 1777 .; chown 4242 .", "could be swapped by other users"),
        ("chmod 555 .", r"is unusable too \(unwritable\)"),
        ("mkdir -m 700 $private; mkdir -m 500 $private/" + KEY, r"is unusable too \(unwritable\)"),
    ],
)
def test_a_private_folder_that_is_not_private_or_no_better_is_refused(place, setup, objection):
    if "chown" in setup:
        require_root()
    place.shell(f"cd tmp; private=gpunode-triton-cache-$(id -u); {setup}")
    with pytest.raises(SourceError) as refusal:
        without_privilege(PrivateFolderSource(Config()).find, "triton", f"{place.folder}/tmp", True)
    assert re.search(objection, refusal.value.failure.detail)
