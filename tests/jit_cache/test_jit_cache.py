"""Judging caches on real filesystems, through `jit-cache`, `exec` and the daemon."""

import asyncio
import json
import os
import subprocess
import sys
import time
from unittest.mock import patch

import pytest

from exporter.app.health_line import status_of
from exporter.config import Config
from exporter.config.schema import JitCache
from exporter.jit_cache.checker import CacheChecker
from exporter.jit_cache.readings import CacheUser
from exporter.workers.one_shot import OneShotWorkers
from tests.rigs.exporter import COMMAND, HANG_SECONDS
from tests.rigs.in_process import wrapped_python
from tests.rigs.namespace import require_root
from tests.rigs.tools import ROOT

pytestmark = pytest.mark.usefixtures("without_nvml")

CACHE = "/var/tmp/home/.nv/ComputeCache"
PRIVATE = "/var/tmp/gpunode-cuda-cache-0"
IN_HOME = {
    "cuda": "CUDA_CACHE_PATH",
    "triton": "TRITON_CACHE_DIR",
    "torch_extensions": "TORCH_EXTENSIONS_DIR",
    "vllm": "VLLM_CACHE_ROOT",
    "flashinfer": "FLASHINFER_WORKSPACE_BASE",
    "cupy": "CUPY_CACHE_DIR",
    "miopen": "MIOPEN_CUSTOM_CACHE_DIR",
    "miopen_db": "MIOPEN_USER_DB_PATH",
    "comgr": "AMD_COMGR_CACHE_DIR",
}
ON = {"enabled": True, "interval": 0.3}


@pytest.fixture(autouse=True)
def home(bare, space):
    space.shell("mkdir /var/tmp/home")
    bare.environment["HOME"] = "/var/tmp/home"


def judge(node, **variables):
    node.environment |= variables
    done = node.call("jit-cache", "--json", node.configure())
    document = json.loads(done.stdout)
    assert done.returncode == ["ok", "warn", "error", "unknown"].index(document["status"])
    return document


def problems(document):
    return {check["name"].removeprefix("jit_cache_") for check in document["checks"] if check["status"] != "ok"}


def paste(node, document):
    lines = [line for check in document["checks"] for line in check["suggestion"].splitlines()]
    before_each_command(node, "\n".join(it.removeprefix("In a shell:") for it in lines if it.startswith("In a shell:")))


def before_each_command(node, script):
    node.wrapper = [*node.wrapper, "sh", "-euc", f'{script}\nexec "$@"', "sh"]


def found(page, cache):
    return {problem for problem, value in page.by("problem", "jit_cache_problem", cache=cache).items() if value}


def test_a_cache_not_yet_created_is_healthy_and_judging_writes_nothing(bare, space):
    assert judge(bare)["status"] == "ok"
    assert space.shell("find /var/tmp -mindepth 1") == "/var/tmp/home\n"


def test_figures_of_a_cache_at_its_limit(bare, space):
    space.shell(f"mkdir -p {CACHE}/a/b; truncate -s 64M {CACHE}/a/b/entry; printf 12345 >{CACHE}/index")
    space.shell(f"ln -s /usr {CACHE}/a/link")
    bare.environment["CUDA_CACHE_MAXSIZE"] = str(64 << 20)
    started = time.monotonic()
    page = bare.read(jit_cache=ON)
    assert page.value("jit_cache_info", cache="self:cuda", kind="cuda", user="root", filesystem="tmpfs") == 1
    assert list(page.by("problem", "jit_cache_problem").values()) == [0] * 11
    assert (page.value("jit_cache_size_bytes"), page.value("jit_cache_entries")) == ((64 << 20) + 5, 2)
    assert (page.value("jit_cache_limit_bytes"), page.value("jit_cache_limit_assumed")) == (64 << 20, 0)
    assert 0 < page.value("jit_cache_lookup_duration_seconds") < time.monotonic() - started


@pytest.mark.parametrize(
    ("setup", "problem", "cause"),
    [
        ("mount --bind -o ro /var/tmp/home /var/tmp/home", "unwritable", "mounted read-only"),
        ("mount -t tmpfs -o ro none /var/tmp/home", "unwritable", "read-only filesystem"),
        ("cd /var/tmp; mount -t tmpfs -o size=1m none home; fallocate -l 1m home/fill", "no_space", "no free blocks"),
        ("cd /var/tmp; mount -t tmpfs -o nr_inodes=2 none home; touch home/fill", "no_space", "no free inodes"),
    ],
)
def test_each_fault_of_a_filesystem_is_named_and_the_suggestion_cures_it(bare, space, setup, problem, cause):
    space.shell(setup)
    document = judge(bare)
    (check,) = document["checks"]
    assert (check["name"], check["target"], check["status"]) == (f"jit_cache_{problem}", "self:cuda", "error")
    assert cause in check["message"]
    assert "Environment=CUDA_CACHE_PATH=" in check["suggestion"]
    paste(bare, document)
    assert judge(bare)["status"] == "ok"


def test_a_closed_home_is_one_result_whose_fix_moves_every_kind_to_a_place_that_suits_it(bare, space):
    scratch = "/var/tmp/ann;\x1b(job)"
    space.shell(
        f'cd /var/tmp; mount -t tmpfs -o mode=555 none home; mkdir "{scratch}"; mount -t tmpfs none "{scratch}"'
    )
    space.shell("mount -o remount,noexec /var/tmp")
    document = judge(bare, TMPDIR=scratch)
    (check,) = document["checks"]
    assert "Triton, torch extensions, vLLM, FlashInfer, CuPy, MIOpen, MIOpen user database, comgr" in check["message"]
    assert space.shell("find /var/tmp -name 'gpunode*'") == ""
    paste(bare, document)
    after = judge(bare)
    assert (after["status"], {cache["kind"] for cache in after["caches"]}) == ("ok", set(IN_HOME))
    in_scratch = {cache["kind"] for cache in after["caches"] if cache["path"].startswith("/var/tmp/ann;")}
    assert in_scratch == {"triton", "torch_extensions", "vllm", "flashinfer"}


def test_noexec_breaks_only_the_kinds_that_load_shared_objects(bare, space):
    space.shell("mount -t tmpfs -o noexec none /var/tmp/home; mkdir -p /var/tmp/home/.triton/cache")
    document = judge(bare, TMPDIR="/var/tmp/home")
    broken = {cache["kind"] for cache in document["caches"] if any(cache["problems"].values())}
    assert broken == {"triton", "inductor", "torch_extensions", "vllm", "flashinfer"}
    assert (problems(document), document["status"]) == ({"noexec"}, "error")


def test_env_prints_nothing_for_healthy_caches(bare):
    done = bare.call("jit-cache", "--env", bare.configure())
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert bare.call("jit-cache", "--env", "--json").returncode == 3


def test_env_moves_whatever_a_move_cures_and_any_path_survives_the_eval(bare, space):
    scratch = "/var/tmp/ann's $(job)\n\udcff"
    space.path(scratch).mkdir()
    build = "home/.cache/torch_extensions/py311_cu128/fused_adam"
    space.shell(f"cd /var/tmp; mkdir -p {build}; touch -d '2 days ago' {build}/lock; chmod 755 {build}/lock")
    space.shell("cd /var/tmp; mkdir -m 555 closed; ln -s home gpunode-cupy-cache-0")
    bare.environment |= {"TMPDIR": scratch, "CUPY_CACHE_DIR": "", "ROCFFT_RTC_CACHE_PATH": "/var/tmp/closed/fft.db"}
    script = f'set -e; lines=$({COMMAND} jit-cache --env); eval "$lines"'
    command = [*bare.wrapper, "sh", "-c", f"{script}; exec env -0"]
    done = subprocess.run(command, env=bare.environment, capture_output=True, check=True)
    variables = dict(line.split("=", 1) for line in os.fsdecode(done.stdout).split("\0")[:-1])
    del variables["PWD"]
    assert variables == bare.environment | {
        "CUPY_CACHE_DIR": f"{scratch}/gpunode-cupy-cache-0",
        # Inductor cannot build under such a TMPDIR.
        "TORCHINDUCTOR_CACHE_DIR": "/var/tmp/gpunode-inductor-cache-0",
        "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0",
        "TORCH_EXTENSIONS_DIR": "/var/tmp/gpunode-torch_extensions-cache-0",
        "ROCFFT_RTC_CACHE_PATH": "/var/tmp/gpunode-rocfft-cache-0/kernels.db",
    }
    assert b"/var/tmp/gpunode-cupy-cache-0 is not a real folder" in done.stderr
    assert judge(bare, **variables)["status"] == "ok"
    assert space.path(f"/var/tmp/{build}/lock").exists()


def test_env_exits_2_if_no_place_will_do_and_still_moves_the_rest(bare, space):
    space.shell("mount -o remount,noexec /var/tmp; mount --rbind /tmp /tmp; mount -o remount,bind,ro /tmp")
    bare.environment |= {"TMPDIR": "/var/tmp/gone", "CUPY_CACHE_DIR": ""}
    done = bare.call("jit-cache", "--env", bare.configure())
    assert (done.returncode, done.stdout) == (2, "export CUPY_CACHE_DIR=/var/tmp/gpunode-cupy-cache-0\n")
    assert "no other folder is usable: /var/tmp/gpunode-triton-cache-0 is unusable too (noexec)" in done.stderr


def test_a_users_cache_leaves_the_exit_code_of_health_alone():
    def status(target):
        check = {"name": "jit_cache_network_filesystem", "target": target, "status": "warn"}
        verdict = {"action": "none", "reason": "", "state": "current"}
        return status_of({"verdict": verdict, "simulated": False, "checks": [check]}, acts_on_it=False)[0]

    targets = ("user:ann:cuda", "workload:ann:triton", "path:/scratch:cuda", "self:cuda")
    assert list(map(status, targets)) == ["ok", "ok", "warn", "warn"]


def test_a_symlinked_or_relative_cache_is_judged_where_it_really_is(bare, space):
    space.fuse("/var/tmp/remote", kind="fuse.sshfs")
    space.shell("ln -s /var/tmp/remote /var/tmp/home/.nv")
    document = judge(bare)
    assert (problems(document), document["status"]) == ({"network_filesystem"}, "warn")
    bare.wrapper += ["env", "--chdir=/var/tmp"]
    (cache,) = judge(bare, CUDA_CACHE_PATH="new/cache")["caches"]
    assert (cache["path"], any(cache["problems"].values())) == ("/var/tmp/new/cache", False)


def test_a_filesystem_that_refuses_locks_and_whose_name_stays_out_of_labels(bare, space):
    space.fuse(CACHE, "no_locks", kind="fuse.chosen-by-a-user")
    document = judge(bare)
    assert (problems(document), document["caches"][0]["filesystem"]) == ({"no_locks"}, "fuse")


def test_a_lock_is_stuck_only_while_another_keeps_waiting_and_judging_leaves_it_alone(bare, space):
    space.shell(f"mkdir -p {CACHE}")
    holder = space.lock(f"{CACHE}/index")
    assert problems(judge(bare)) == set()
    space.lock(f"{CACHE}/index", waits=True)
    assert problems(judge(bare)) == {"lock_stuck"}
    holder.kill()
    assert problems(judge(bare)) == set()


def test_a_lock_that_is_busy_but_changes_hands_is_not_stuck(bare, space):
    space.shell(f"mkdir -p {CACHE}")
    turns = "fcntl.lockf(file, fcntl.LOCK_EX); time.sleep(0.003); fcntl.lockf(file, fcntl.LOCK_UN); time.sleep(0.0001)"
    code = f"import fcntl, time\nfile = open('{CACHE}/index', 'a'); print(flush=True)\nwhile True: {turns}"
    for _ in range(8):
        space.start(sys.executable, "-c", code)
    assert problems(judge(bare)) == set()


def test_caches_stay_unresponsive_when_so_many_hang_that_no_worker_is_started(bare, space):
    space.fuse("/var/tmp/hung", "hang")
    config = Config(jit_cache=JitCache(timeout=0.2))
    hung = CacheUser("path", ("triton",), "0", "/var/tmp/hung/cache")

    async def three_surveys():
        workers = OneShotWorkers()
        checker = CacheChecker(workers)
        try:
            found = [(await checker.check(hung, config))[0].status.found for _ in range(3)]
            return found, len(workers.pool.pids)
        finally:
            await workers.pool.close(grace_seconds=0)

    python = wrapped_python(bare.wrapper, bare.folder)
    with patch.object(sys, "executable", python), patch("exporter.workers.one_shot.MAX_ABANDONED", 1):
        assert asyncio.run(three_surveys()) == ([["unresponsive"]] * 3, 1)


def test_many_caches_of_many_users_share_a_worker_and_a_hung_mount_costs_only_its_own(bare, space):
    require_root()
    space.fuse("/var/tmp/hung", "hang", kind="fuse.sshfs")
    space.shell("cd /var/tmp; for n in $(seq 4200 4239); do mkdir -m 700 $n; chown $n $n; done; mkdir 4200/a")
    space.shell("cd /var/tmp; mkdir -m 770 team; chgrp 4202 team")
    local = [f"/var/tmp/{uid}" for uid in range(4200, 4240)]
    hung = [f"/var/tmp/hung/{number}" for number in range(100)]
    others = [{"path": "/var/tmp/team", "user": "4202"}, {"path": "/var/tmp/team", "user": "4203", "kind": "cupy"}]
    starts = bare.folder / "starts"
    bare.wrapper = [*space.enter, "sh", "-c", f'echo "$*" >>{starts}; exec "$@"', "sh"]
    page = bare.read(jit_cache=ON | {"paths": [*hung, *local, *others], "timeout": HANG_SECONDS - 1})
    problems = {key for key, value in page.by(("cache", "problem"), "jit_cache_problem").items() if value}
    assert problems == {
        ("path:/var/tmp/4200:cuda", "unwritable"),
        ("path:/var/tmp/team:cupy", "unwritable"),
        *((f"path:{path}:cuda", problem) for path in hung for problem in ("unresponsive", "network_filesystem")),
    }
    assert page.labels("jit_cache_info", cache="path:/var/tmp/4239:cuda")["user"] == "4239"
    # One for the exporter's own caches.
    assert starts.read_text().count("CacheSource") == 2


def test_a_users_own_fuse_mount_is_judged_by_a_worker_that_it_admits(bare, space):
    require_root()
    space.shell("mkdir /var/tmp/mine; touch /var/tmp/behaviour")
    mounter = "import os, fuse; os.getuid = os.getgid = lambda: 4242; fuse.main('/var/tmp/mine', 'fuse', 'behaviour')"
    space.start("env", "-C", "/var/tmp", f"PYTHONPATH={ROOT}/tests/rigs", sys.executable, "-c", mounter)
    bare.wrapper = space.enter
    page = bare.read(jit_cache=ON | {"paths": [{"path": "/var/tmp/mine", "user": "4242"}, "/var/tmp/home"]})
    assert page.value("jit_cache_problem", cache="path:/var/tmp/mine:cuda", problem="unwritable") == 0


def test_a_lock_whose_waiters_cannot_be_seen_is_stuck_if_it_never_changes_hands(bare, space):
    space.shell(f"mkdir -p {CACHE}")
    space.lock(f"{CACHE}/index")
    bare.wrapper = [*space.enter, "unshare", "--pid", "--fork", "--mount-proc"]
    assert problems(judge(bare)) == {"lock_stuck"}


def test_a_hung_mount_costs_one_child_and_only_its_own_cache_and_recovers(bare, space):
    behave = space.fuse(CACHE, "hang", kind="fuse.sshfs")
    space.shell("mkdir -p /var/tmp/home/.triton/cache")
    daemon = bare.serve(jit_cache=ON | {"timeout": HANG_SECONDS})
    page = daemon.scrape_until(lambda page: page.find("jit_cache_info"))
    assert found(page, "self:cuda") == {"unresponsive", "network_filesystem"}
    assert page.find("jit_cache_size_bytes", cache="self:cuda") == []
    for size in range(1, 4):
        space.shell(f"truncate -s {size} /var/tmp/home/.triton/cache/entry")
        page = daemon.scrape_until(lambda page: page.value("jit_cache_size_bytes", cache="self:triton") == size)  # noqa: B023
        assert "unresponsive" in found(page, "self:cuda")
        # The stuck one, the present round's, and the last round's on its way out.
        assert len(daemon.workers()) <= 3
    behave("")
    daemon.scrape_until(lambda page: found(page, "self:cuda") == {"network_filesystem"})


def test_other_libraries_caches_are_judged_where_they_exist_or_are_named(bare, space):
    space.shell("cd /var/tmp; mkdir -p home/.triton/cache xdg/vllm xdg/comgr torchinductor_ann home/.cache/miopen")
    space.shell("cd /var/tmp; mkdir -p home/.cache/flashinfer; chmod 500 xdg/vllm; touch fft.db")
    variables = {"XDG_CACHE_HOME": "/var/tmp/xdg", "TMPDIR": "/var/tmp", "USER": "ann", "AMD_COMGR_CACHE": "0"}
    document = judge(bare, **variables, CUPY_CACHE_DIR="/var/tmp/cupy", ROCFFT_RTC_CACHE_PATH="/var/tmp/fft.db")
    assert {cache["kind"]: cache["path"].removeprefix("/var/tmp/") for cache in document["caches"]} == {
        "cuda": "home/.nv/ComputeCache",
        "triton": "home/.triton/cache",
        "inductor": "torchinductor_ann",
        "vllm": "xdg/vllm",
        "flashinfer": "home/.cache/flashinfer",
        "cupy": "cupy",
        "miopen": "home/.cache/miopen",
        "comgr": "xdg/comgr",
        "rocfft": "fft.db",
    }
    bad = {(check["name"], check["target"]) for check in document["checks"] if check["status"] != "ok"}
    assert bad == {("jit_cache_unwritable", "self:vllm"), ("jit_cache_disabled", "self:comgr")}


def test_an_amd_node_is_not_faulted_for_having_no_cuda_cache(mi300x_sysfs):
    mi300x_sysfs.environment["HOME"] = ""
    assert mi300x_sysfs.read(jit_cache=ON).find("jit_cache_info", kind="cuda") == []


def test_another_users_cache_is_judged_as_that_user_or_is_unknown(bare, space):
    require_root()
    space.shell("cd /var/tmp; mkdir -m 700 closed by-sudo; chown 4242 closed")
    paths = ["/var/tmp/closed", {"path": "/var/tmp/by-sudo", "user": "4242"}]
    settings = ON | {"paths": paths, "users": ["nobody", "no-such-user"]}
    closed, by_sudo = "path:/var/tmp/closed:cuda", "path:/var/tmp/by-sudo:cuda"

    page = bare.read(jit_cache=settings)
    for cache in (closed, by_sudo, "user:nobody:cuda"):
        assert page.value("check_status", target=cache) == 3
        assert page.value("jit_cache_problem", cache=cache, problem="unwritable") is None
    assert page.value("jit_cache_unknown_info", cache="user:no-such-user:cuda", reason="no_such_user") == 1

    bare.wrapper = space.enter
    page = bare.read(jit_cache=settings)
    assert page.value("check_status", target=closed) == 0
    assert found(page, by_sudo) == found(page, "user:nobody:cuda") == {"unwritable"}


def test_the_terminal_gets_problems_with_fixes_and_no_control_codes(bare):
    bare.environment |= {"CUDA_CACHE_PATH": "/var/tmp/\x1b[2J\udcff", "CUDA_CACHE_MAXSIZE": "1G"}
    done = bare.run("jit-cache", bare.configure())
    assert done.returncode == 1
    assert r"/var/tmp/\x1b[2J\udcff" in done.stdout
    assert "export CUDA_CACHE_MAXSIZE=1073741824" in done.stdout
    assert bare.call("jit-cache", "--no-such-flag").returncode == 3


def run_exec(node, **variables):
    node.environment |= variables
    done = node.run("exec", "--", "sh", "-c", 'echo "${CUDA_CACHE_PATH-unset}"; cat; exit 7', input="input")
    path, rest = done.stdout.split("\n")
    assert (done.returncode, rest) == (7, "input")
    return path, done.stderr


def test_exec_changes_nothing_when_the_cache_is_usable(bare):
    assert run_exec(bare) == ("unset", "")
    script = "env | sort; grep SigIgn /proc/self/status; ls /proc/self/fd"
    direct = subprocess.run([*bare.wrapper, "sh", "-c", script], env=bare.environment, capture_output=True, text=True)
    assert bare.run("exec", "--", "sh", "-c", script).stdout == direct.stdout


def test_exec_moves_every_unusable_default_and_leaves_an_explicit_choice_alone(bare, space):
    space.shell("chmod 555 /var/tmp/home")
    chosen = {"CUPY_CACHE_DIR": "/var/tmp/home/cupy", "CUDA_CACHE_DISABLE": "1"}
    bare.environment |= chosen
    done = bare.run("exec", "--", "env")
    variables = dict(line.split("=", 1) for line in done.stdout.splitlines())
    moved = {name: f"/var/tmp/gpunode-{kind}-cache-0" for kind, name in IN_HOME.items() if kind not in ("cuda", "cupy")}
    assert variables == bare.environment | moved
    assert ("CuPy" in done.stderr, "CUDA" in done.stderr) == (False, False)


def test_exec_moves_an_unusable_cache_and_says_why(bare, space):
    path, said = run_exec(bare, HOME="")
    assert path == PRIVATE
    assert "neither CUDA_CACHE_PATH nor HOME is set" in said
    assert space.shell(f"stat -c %a {PRIVATE}") == "700\n"


def test_exec_does_not_become_the_first_to_wait_for_a_held_lock(bare, space):
    space.shell(f"mkdir -p {CACHE}")
    space.lock(f"{CACHE}/index")
    assert run_exec(bare)[0] == PRIVATE


def test_exec_does_not_wait_on_a_hung_home(bare, space):
    space.fuse("/var/tmp/home", "hang")
    path, said = run_exec(bare)
    assert (path, "does not answer" in said) == (PRIVATE, True)


def test_exec_does_not_move_a_cache_whose_fault_would_follow_it(bare):
    path, said = run_exec(bare, CUDA_CACHE_MAXSIZE="1G")
    assert (path, "not a plain number" in said) == ("unset", True)


def test_exec_exit_codes_of_its_own(bare):
    codes = [bare.run("exec", *arguments).returncode for arguments in (["--", "no-such-command"], ["/etc/passwd"])]
    assert [*codes, bare.call("exec").returncode] == [127, 126, 125]
