"""Judging caches on real filesystems, through `jit-cache`, `exec` and the daemon."""

import json
import subprocess
import sys

import pytest

from exporter.sampling.errands import MAX_ABANDONED
from tests.rigs.namespace import require_root

CACHE = "/var/tmp/home/.nv/ComputeCache"
PRIVATE = "/var/tmp/gpunode-cuda-cache-0"
ON = {"enabled": True, "interval": 0.3, "timeout": 2}


@pytest.fixture(autouse=True)
def home(bare, space):
    space.shell("mkdir /var/tmp/home")
    bare.environment["HOME"] = "/var/tmp/home"


def judge(node, **variables):
    node.environment |= variables
    done = node.run("jit-cache", "--json", node.configure(jit_cache={"timeout": 2}))
    document = json.loads(done.stdout)
    assert done.returncode == ["ok", "warn", "error", "unknown"].index(document["status"])
    return document


def problems(document):
    return {check["name"].removeprefix("jit_cache_") for check in document["checks"] if check["status"] != "ok"}


def found(page, cache):
    return {problem for problem, value in page.by("problem", "jit_cache_problem", cache=cache).items() if value}


def test_a_cache_not_yet_created_is_healthy_and_judging_writes_nothing(bare, space):
    assert judge(bare)["status"] == "ok"
    assert space.shell("find /var/tmp -mindepth 1") == "/var/tmp/home\n"


def test_figures_of_a_cache_at_its_limit(bare, space):
    space.shell(f"mkdir -p {CACHE}/a/b; truncate -s 64M {CACHE}/a/b/entry; printf 12345 >{CACHE}/index")
    space.shell(f"ln -s /usr {CACHE}/a/link")
    bare.environment["CUDA_CACHE_MAXSIZE"] = str(64 << 20)
    page = bare.read(jit_cache=ON)
    assert page.value("jit_cache_info", cache="self:cuda", kind="cuda", user="root", filesystem="tmpfs") == 1
    assert list(page.by("problem", "jit_cache_problem").values()) == [0] * 11
    assert (page.value("jit_cache_size_bytes"), page.value("jit_cache_entries")) == ((64 << 20) + 5, 2)
    assert (page.value("jit_cache_limit_bytes"), page.value("jit_cache_limit_assumed")) == (64 << 20, 0)
    assert 0 < page.value("jit_cache_lookup_duration_seconds") < 2


@pytest.mark.parametrize(
    ("variables", "expected", "limit"),
    [
        ({"CUDA_CACHE_DISABLE": "1", "HOME": ""}, {"disabled"}, 1 << 30),
        ({"CUDA_CACHE_DISABLE": "0", "CUDA_CACHE_PATH": "", "CUDA_CACHE_MAXSIZE": ""}, set(), 1 << 30),
        ({"HOME": ""}, {"no_path"}, 1 << 30),
        ({"CUDA_CACHE_MAXSIZE": str((64 << 20) - 1)}, {"maxsize_too_small"}, (64 << 20) - 1),
        ({"CUDA_CACHE_MAXSIZE": str(8 << 30)}, set(), 4 << 30),
        *(({"CUDA_CACHE_MAXSIZE": text}, {"maxsize_invalid"}, None) for text in ("1G", "-1", "0x40000000", "１２")),  # noqa: RUF001
    ],
)
def test_settings(bare, variables, expected, limit):
    document = judge(bare, **variables)
    assert problems(document) == expected
    assert document["caches"][0].get("limit_bytes") == limit


@pytest.mark.parametrize(
    ("setup", "problem", "cause"),
    [
        ("chmod 555 /var/tmp/home", "unwritable", "/var/tmp/home is not writable (owner uid 0, mode 0555)"),
        ("mount --bind -o ro /var/tmp/home /var/tmp/home", "unwritable", "mounted read-only"),
        ("mount -t tmpfs -o ro none /var/tmp/home", "unwritable", "read-only filesystem"),
        ("touch /var/tmp/home/.nv", "unwritable", "is not a folder"),
        ("ln -s /var/tmp/gone /var/tmp/home/.nv", "unwritable", "symlink that leads nowhere"),
        (f"mkdir -p {CACHE}/f; chmod 500 {CACHE}/f", "unwritable", f"{CACHE}/f is not writable"),
        (f"mkdir -p {CACHE}; touch {CACHE}/index; chmod 400 {CACHE}/index", "index_unwritable", "mode 0400"),
        (f"mkdir -p {CACHE}; mkfifo {CACHE}/index", "index_unwritable", "not a regular file"),
        ("cd /var/tmp; mount -t tmpfs -o size=1m none home; fallocate -l 1m home/fill", "no_space", "no free blocks"),
        ("cd /var/tmp; mount -t tmpfs -o nr_inodes=2 none home; touch home/fill", "no_space", "no free inodes"),
    ],
)
def test_each_fault_of_a_filesystem_is_named_and_the_suggestion_cures_it(bare, space, setup, problem, cause):
    space.shell(setup)
    (check,) = judge(bare)["checks"]
    assert (check["name"], check["target"], check["status"]) == (f"jit_cache_{problem}", "self:cuda", "error")
    assert cause in check["message"]
    assert "Environment=CUDA_CACHE_PATH=" in check["suggestion"]
    pasted = check["suggestion"].splitlines()[0].removeprefix("In a shell:")
    bare.wrapper += ["sh", "-c", f'{pasted}; exec "$@"', "sh"]
    assert judge(bare)["status"] == "ok"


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
    assert [problems(judge(bare)) for _ in range(3)] == [set()] * 3


def test_caches_stay_unresponsive_when_so_many_hang_that_no_worker_is_started(bare, space):
    space.fuse("/var/tmp/hung", "hang")
    paths = [{"path": f"/var/tmp/hung/{number}", "user": "0"} for number in range(MAX_ABANDONED)]
    daemon = bare.serve(jit_cache=ON | {"paths": paths, "timeout": 0.5})
    for size in (1, 2, 3):
        space.shell(f"mkdir -p {CACHE}; truncate -s {size} {CACHE}/entry")
        page = daemon.scrape_until(lambda page: page.value("jit_cache_size_bytes", cache="self:cuda") == size)  # noqa: B023
    assert sum(page.by("cache", "jit_cache_problem", problem="unresponsive").values()) == MAX_ABANDONED


def test_a_lock_whose_waiters_cannot_be_seen_is_stuck_if_it_never_changes_hands(bare, space):
    space.shell(f"mkdir -p {CACHE}")
    space.lock(f"{CACHE}/index")
    bare.wrapper = [*space.enter, "unshare", "--pid", "--fork", "--mount-proc"]
    assert problems(judge(bare)) == {"lock_stuck"}


def test_a_hung_mount_costs_one_child_and_only_its_own_cache_and_recovers(bare, space):
    behave = space.fuse(CACHE, "hang", kind="fuse.sshfs")
    space.shell("mkdir -p /var/tmp/home/.triton/cache")
    daemon = bare.serve(jit_cache=ON | {"timeout": 1})
    page = daemon.scrape_until(lambda page: page.find("jit_cache_info"))
    assert found(page, "self:cuda") == {"unresponsive", "network_filesystem"}
    assert page.find("jit_cache_size_bytes", cache="self:cuda") == []
    for size in range(1, 6):
        space.shell(f"truncate -s {size} /var/tmp/home/.triton/cache/entry")
        page = daemon.scrape_until(lambda page: page.value("jit_cache_size_bytes", cache="self:triton") == size)  # noqa: B023
        assert "unresponsive" in found(page, "self:cuda")
        # The stuck one, the present round's, and an attempt at NVML.
        assert len(daemon.workers()) <= 4
    behave("")
    daemon.scrape_until(lambda page: found(page, "self:cuda") == {"network_filesystem"})


def test_a_large_cache_is_measured_within_the_caps_and_has_no_size_past_them(bare, space):
    space.shell(f"mkdir -p {CACHE}/0; cd {CACHE}/0; seq 100000 | xargs touch")
    assert bare.read(jit_cache=ON | {"max_walk_time": 30}).value("jit_cache_entries") == 100_000
    for cap in ({"max_entries": 1000}, {"max_walk_time": "1ms"}):
        page = bare.read(jit_cache=ON | cap)
        assert (page.value("jit_cache_size_bytes"), page.value("jit_cache_unmeasured")) == (None, 1)
        assert page.value("check_status", check="jit_cache") == 0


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
    assert bare.run("jit-cache", "--no-such-flag").returncode == 3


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


@pytest.mark.parametrize("variables", [{"CUDA_CACHE_PATH": "/nowhere"}, {"CUDA_CACHE_DISABLE": "1"}])
def test_exec_leaves_an_explicit_choice_alone(bare, variables):
    assert run_exec(bare, HOME="", **variables) == (variables.get("CUDA_CACHE_PATH", "unset"), "")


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


@pytest.mark.parametrize(
    ("setup", "objection"),
    [
        (f"mkdir -m 700 /var/tmp/real; ln -s real {PRIVATE}", "is not a real folder"),
        (f"mkdir -m 750 {PRIVATE}", "is open to other users"),
        (f"mkdir -m 700 {PRIVATE}; chown 4242 {PRIVATE}", "belongs to another user"),
        ("mount -o remount,size=1m /var/tmp; fallocate -l 1m /var/tmp/fill", "is no better (no_space)"),
    ],
)
def test_exec_refuses_a_private_folder_that_is_not_private_or_no_better(bare, space, setup, objection):
    if "chown" in setup:
        require_root()
    space.shell(setup)
    path, said = run_exec(bare, HOME="")
    assert (path, objection in said) == ("unset", True)


def test_exec_exit_codes_of_its_own(bare):
    codes = [bare.run("exec", *arguments).returncode for arguments in (["--", "no-such-command"], ["/etc/passwd"], [])]
    assert codes == [127, 126, 125]
