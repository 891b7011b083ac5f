"""`health`, and the Slurm script against a recording scontrol."""

import json
import subprocess

import pytest

from tests.rigs.exporter import COMMAND
from tests.rigs.files import put
from tests.rigs.nvidia.node import NvidiaNode
from tests.rigs.prometheus import free_address
from tests.rigs.tools import ROOT


@pytest.fixture
def node(make_node):
    return make_node(NvidiaNode, count=2)


def log_xid(node, code):
    node.log(f"NVRM: Xid (PCI:{node.addresses[0][:-2]}): {code}, text")


def codes(node, url):
    """Plain, for Nagios, and as node-problem-detector's config runs it."""
    (rule,) = json.loads((ROOT / "deploy/node-problem-detector/gpunode.json").read_text())["rules"]
    done = [node.run(*arguments, "--url", url) for arguments in (["health"], ["health", "--for=nagios"], rule["args"])]
    assert [(one.stdout.count("\n"), one.stderr) for one in done] == [(1, "")] * 3
    return [one.returncode for one in done], done[0].stdout


def test_health_gives_one_line_and_exits_2_only_for_a_drain_or_worse(node):
    daemon = node.serve()
    assert codes(node, daemon.url) == ([0, 0, 0], "OK: 2 GPUs, and no finding\n")
    log_xid(node, 94)
    daemon.scrape()
    assert codes(node, daemon.url)[0] == [1, 1, 0]
    log_xid(node, 79)
    daemon.scrape()
    exits, line = codes(node, daemon.url)
    assert exits == [2, 2, 1]
    assert line.startswith(
        f"REBOOT: xid_serious: GPU {node.addresses[0]} (serial {node.gpus[node.addresses[0]]['Serial']})"
    )
    document = json.loads(node.run("health", "--json", "--url", daemon.url).stdout)
    assert (document["status"], document["action"], document["checks"][0]["name"]) == ("error", "reboot", "xid_serious")


def test_what_is_not_a_gpus_fault_never_drains(node):
    node.environment["CUDA_CACHE_PATH"] = "/etc/passwd/cache"
    settings = {"hub": True, "hub_interval": 1, "hf_cache": "/etc/passwd/hub", "min_free_gib": 10**9}
    daemon = node.serve(doctor=settings, jit_cache={"enabled": True, "paths": "/etc/passwd/other"})
    daemon.scrape_until(lambda page: len([it for it in page.find("check_status") if it.value in (1, 2)]) >= 5)
    assert daemon.health()["status"] == "error"
    assert codes(node, daemon.url)[0] == [1, 1, 0]


def test_an_absent_blind_or_stale_daemon_is_unknown(node):
    assert codes(node, free_address())[0] == [3, 3, 2]
    settings = {"deadline": 0.5, "idle_interval": 0.05, "share_window": 999}
    stale = node.serve(sampling=settings, doctor={"deadline": 0.1})
    stale.scrape_until(lambda _: stale.health()["verdict"]["state"] == "stale")
    assert codes(node, stale.url)[0] == [3, 3, 2]
    node.fault("error 18", "init")
    assert codes(node, node.serve().url)[0] == [3, 3, 2]


def test_health_does_not_wait_for_a_gpu_that_has_just_hung(node):
    daemon = node.serve(sampling={"deadline": 50})
    node.fault("hang", node.addresses[0])
    assert codes(node, daemon.url)[0] == [0, 0, 0]


def test_the_slurm_script_drains_with_the_reason_and_lifts_only_its_own_drains(node):
    updates = node.folder / "updates"
    put(
        node.folder / "scontrol",
        f'#!/bin/sh\nif [ "$1" = show ]; then cat {node.folder}/shown; else echo "$*" >>{updates}; fi',
    )
    (node.folder / "scontrol").chmod(0o755)
    daemon = node.serve()

    def check(state, reason="", dry_run="DRY_RUN=0", url=daemon.url):
        updates.write_text("")
        put(
            node.folder / "shown",
            f"NodeName=n1\n   State={state} ThreadsPerCore=2\n" + f"   Reason={reason} [root@now]" * bool(reason),
        )
        put(
            node.folder / "settings",
            f"{dry_run} URL={url} EXPORTER={COMMAND} SCONTROL={node.folder}/scontrol LOGGER=true",
        )
        environment = {"GPUNODE_SETTINGS": str(node.folder / "settings"), "SLURMD_NODENAME": "n1"}
        subprocess.run([ROOT / "deploy/slurm/gpunode-health-check"], env=environment, check=True, capture_output=True)
        return updates.read_text().strip()

    assert check("IDLE") == check("IDLE+DRAIN", "bad DIMM") == ""
    assert check("IDLE+DRAIN", "gpunode: reset: old") == "update NodeName=n1 State=UNDRAIN"
    assert check("IDLE+DRAIN", "gpunode: reset: old", url=free_address()) == ""
    log_xid(node, 119)
    daemon.scrape()
    assert check("MIXED", dry_run="") == check("IDLE+DRAIN", "bad DIMM") == ""
    drain = check("MIXED")
    assert drain.startswith("update NodeName=n1 State=DRAIN Reason=gpunode: reset: xid_serious: GPU 0000:18:00.0")
    assert check("MIXED+DRAIN", drain.partition("Reason=")[2]) == ""
