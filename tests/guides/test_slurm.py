"""The Slurm guide's settings and output are those of the hook."""

import re

from exporter.slurm.settings import DEFAULTS, load_settings
from tests.rigs.slurm_hook import IN_SERVICE, Hook, SimulatedDaemon, without_id
from tests.rigs.tools import ROOT

GUIDE = (ROOT / "docs/guides/slurm.md").read_text()


def test_the_steps_lead_from_a_dry_run_to_a_drain(tmp_path, request):
    daemon = SimulatedDaemon()
    request.addfinalizer(daemon.stop)
    hook = Hook(tmp_path, daemon.url)
    del hook.settings["DRY_RUN"]
    daemon.fault()
    hook.call()
    assert hook.node == IN_SERVICE
    assert hook.said.startswith("dry run: ")
    assert without_id(hook.said) in without_id(GUIDE)

    hook.more_settings = re.search(r"echo (\S+) \| sudo tee -a /etc/default/gpunode-health-check", GUIDE)[1]
    hook.call()
    assert hook.state == "IDLE+DRAIN"
    assert f"\nn1 {without_id(hook.reason)}\n" in without_id(GUIDE)


def test_the_example_of_a_test_command_is_accepted(tmp_path):
    example = re.search(r"(?m)^RETURN_CHECK='(.*)'$", GUIDE)
    (tmp_path / "settings").write_text(example[0])
    settings = load_settings({"GPUNODE_SETTINGS": str(tmp_path / "settings")})
    assert settings.mistakes == ()
    assert settings.return_check == example[1]


def test_the_table_has_every_setting_and_its_default():
    rows = re.findall(r"(?m)^\| (`[A-Z].*?) \|(.*?)\|", GUIDE)
    listed = {}
    for names, default in rows:
        listed |= dict.fromkeys(re.findall(r"\w+", names), default.strip(" `"))
    assert DEFAULTS.keys() <= listed.keys()
    for name in ("DRY_RUN", "WAIT", "ON_UNKNOWN", "RETURN_CHECK_TIMEOUT", "STATE_DIR"):
        assert listed[name] == DEFAULTS[name]
