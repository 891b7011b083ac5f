"""Workers that are forked from a short command. pytest has threads, so a script with one thread starts them."""

import json
import signal
import subprocess
import sys

import pytest

from tests.rigs.tools import ROOT


@pytest.fixture(scope="module")
def seen():
    script = [sys.executable, "-m", "tests.workers.forking_command"]
    return json.loads(subprocess.run(script, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)


def test_a_worker_is_forked_only_where_that_is_allowed_and_there_is_one_thread(seen):
    assert seen["is_forked"] == {"allowed": True, "with_a_thread": False, "afterwards": False}


def test_a_forked_worker_has_its_own_session_and_variables_and_none_of_the_commands_descriptors(seen):
    assert seen["surroundings"] == {
        "descriptors": ["pipe", "/dev/null", "/dev/null", "socket"],
        "variables": ["ONLY=this"],
        "leads_a_session": True,
    }


def test_a_forked_worker_that_hangs_costs_its_deadline_and_obeys_sigterm(seen):
    assert seen["hang"] == ["timeout", 0]


def test_a_forked_worker_that_crashes_is_reported_with_its_signal(seen):
    assert seen["crash"] == ["crashed", -signal.SIGSEGV]


def test_forking_leaves_no_child_and_no_descriptor_in_the_command(seen):
    assert seen["left_behind"] == []
