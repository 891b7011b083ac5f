"""Config files as people really write them, and as they get them wrong."""

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from exporter.config import Config, ConfigError
from exporter.config.load import load
from tests.rigs.tools import ROOT

SAMPLE = "# é\nlog:\n  level: debug\nsampling:\n  deadline: 1m30s\nnvidia:\n  gpm: off\n"
ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "c.yaml"

    def read(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(path, Config)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_encodings_and_line_ends(read, encoding, newline):
    config = read(SAMPLE.replace("\n", newline).encode(encoding))
    assert (config.log.level, config.sampling.deadline, config.nvidia.gpm) == ("debug", 90, False)


@pytest.mark.parametrize(
    "text", ["", "\n", "# nothing\n", "---\n", "amd:\nlog: {}\n---\n", "log:\n  level:\n", "\ufeff"]
)
def test_an_empty_file_section_or_value_gives_the_defaults(read, text):
    assert read(text) == Config()


@pytest.mark.parametrize(
    ("text", "seconds"), [("15s", 15), ("15", 15), ("'15'", 15), ("1.5", 1.5), ("250ms", 0.25), ("1h 2m3s", 3723)]
)
def test_durations(read, text, seconds):
    assert read(f"sampling: {{deadline: {text}}}").sampling.deadline == seconds


@pytest.mark.parametrize(("text", "value"), [("yes", True), ("On", True), ("'true'", True), ("NO", False)])
def test_booleans(read, text, value):
    assert read(f"amd: {{enabled: {text}}}").amd.enabled is value


def test_one_value_serves_for_a_list_and_addresses_are_not_taken_for_numbers(read):
    config = read("web:\n  listen_address: :9000\nsampling:\n  ignore_gpus:\n  - 0000:45:00.0\n  - 00000000:1A:00.0\n")
    assert config.web.listen_address == (":9000",)
    assert config.sampling.ignore_gpus == ("0000:45:00.0", "0000:1a:00.0")


def test_anchors_and_merges(read):
    config = read("amd: &off {enabled: no}\nnvidia:\n  <<: *off\n  gpm: no\n")
    assert (config.amd.enabled, config.nvidia.enabled, config.nvidia.gpm) == (False, False, False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("amd:\n  backnd: auto\n", ":2: unknown key 'amd.backnd'; the nearest valid one is 'amd.backend'"),
        ("amd:\nslot_order: port\n", ":2: unknown key 'slot_order'; the nearest valid one is 'amd.slot_order'"),
        ("amd.backend: auto\n", ":1: 'amd.backend' must be nested: write 'amd:', and indent 'backend:' below it"),
        ("health:\n  actions.link_down: watch\n", ":2: 'actions.link_down' must be nested: write 'actions:', and"),
        ("amd-smi.path: /opt\n", ":1: unknown key 'amd-smi.path'"),
        ("log: {}\namd: {}\nlog: {}\n", ":3: duplicate key 'log', first set on line 1"),
        ("amd:\n  backend: rocm\n", ":2: amd.backend is 'rocm', but must be one of amdsmi, auto, sysfs"),
        ("amd:\n  enabled: 2\n", ":2: amd.enabled is '2', but must be true or false"),
        ("amd:\n  enabled: [yes]\n", ":2: amd.enabled must be a single value, not a list"),
        ("amd: sysfs\n", ":1: amd must hold 'key: value' lines, not 'sysfs'"),
        ("- amd\n", ":1: the file must hold 'key: value' lines, not a list"),
        ("sampling:\n  deadline: -1\n", ":2: sampling.deadline is '-1', but must be a duration such as"),
        ("sampling:\n  deadline: .nan\n", ":2: sampling.deadline is '.nan', but must be a duration such as"),
        ("sampling:\n  deadline: 0s\n", "must be a duration of 1ms or more"),
        ("web:\n  listen_address: 19835\n", ":2: web.listen_address is '19835', but must be an address such as"),
        ("web:\n  listen_address: []\n", ":2: web: listen_address must name at least one address"),
        ("amd:\n\tbackend: auto\n", ":2: a tab is not allowed here; use spaces"),
        ("amd:\n  enabled: yes\n\tbackend: auto\n", ":3: a tab is not allowed here; use spaces"),
        ("log:\n  level: 'info\n", "invalid YAML"),
        ("log: {}\n---\namd: {}\n", ":3: a second YAML document"),
        (b"log: {}\n# caf\xe9\n", ":2: this is not UTF-8 or UTF-16"),
        *((SAMPLE.encode(name), ":1: this is not UTF-8 or UTF-16 with a") for name in ("utf-16-le", "utf-32")),
        ("log: {}\n\x07\n", ":2: a control character"),
        ("# é\r\nlog: {}\r\n\x07".encode("utf-16"), ":3: a control character"),
        ("amd:\r\n\tbackend: auto\r\n".encode("utf-16"), ":2: a tab is not allowed"),
        ("amd: a: b\r\n".encode("utf-8-sig"), ":1: invalid YAML in 'amd: a: b'"),
        ('"\\e[31m": 1\n', r"unknown key '\x1b[31m'"),
        ("amd: &loop {<<: *loop}\n", "refers to nothing before it"),
        ("amd: &a {}\nlog: &a {<<: *a}\n", "duplicate anchor"),
        pytest.param("#" * (1 << 20) + "\n", "larger than the limit of 1 MiB", id="large"),
        pytest.param("[" * 100, "nested deeper than the limit", id="deep"),
        pytest.param("[" * 500_000, "nest", id="very deep"),
        pytest.param(ALIAS_BOMB, "with aliases expanded", id="aliases"),
    ],
)
def test_each_mistake_gets_one_message_that_names_the_place(read, text, message):
    with pytest.raises(ConfigError, match=r"c\.yaml") as raised:
        read(text)
    assert message in str(raised.value)
    assert str(raised.value).isprintable()


words = st.sampled_from(["web", "amd", "sampling", "deadline", "enabled", "listen_address", "ignore_gpus", "<<", "on"])
leaves = words | st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
documents = st.recursive(leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3))
fragments = st.lists(words | st.sampled_from([*":-[]{}&*!|>'\"#?,%\t\n\r ", ": ", "\n  ", "a", "---\n"])).map("".join)


@given(documents.map(yaml.safe_dump) | fragments | st.binary(max_size=40))
def test_any_file_gives_settings_or_a_one_line_error(read, content):
    try:
        outcome = read(content)
    except ConfigError as error:
        outcome = str(error)
    assert isinstance(outcome, Config) or ("c.yaml:" in outcome and "\n" not in outcome)


@given(st.integers(0, 99), st.integers(0, 99), st.integers(1, 999))
def test_the_parts_of_a_duration_add_up(read, hours, minutes, milliseconds):
    config = read(f"sampling: {{deadline: {hours}h{minutes}m{milliseconds}ms}}")
    assert config.sampling.deadline == pytest.approx(hours * 3600 + minutes * 60 + milliseconds / 1000)


def test_check_config_prints_a_file_that_gives_the_same_settings(bare, read):
    bare.config_file.write_text(SAMPLE)
    done = bare.run("check-config", bare.config_file)
    assert (done.returncode, done.stderr) == (0, "")
    assert read(done.stdout) == read(SAMPLE)


@pytest.mark.parametrize(
    ("pattern", "family", "alert"),
    [
        ("gpunode_jit_cache_problem", "gpunode_jit_cache_problem", "JitCacheHung"),
        # These alerts read the family only through recording rules.
        ("gpunode_finding_start_*", "gpunode_finding_start_timestamp_seconds", "GpuMissing"),
        ("gpunode_link_[et]*", "gpunode_link_transmit_bytes_total", "GpuJobStalled"),
    ],
)
def test_check_config_warns_of_a_disabled_family_that_an_alert_reads(bare, read, pattern, family, alert):
    bare.config_file.write_text(f"web:\n  disabled_families: ['{pattern}']\n")
    done = bare.call("check-config", bare.config_file)
    assert done.returncode == 0
    assert read(done.stdout).web.disabled_families == (pattern,)
    (warning,) = done.stderr.splitlines()
    assert f"warning: web.disabled_families drops {family}." in warning
    assert alert in warning


def test_the_example_config_is_valid(bare):
    assert bare.call("check-config", ROOT / "deploy/config.example.yaml").returncode == 0


@pytest.mark.parametrize("command", [["check-config"], ["metrics", "--config.file"], ["--config.file"]])
def test_commands_report_a_bad_file_in_one_line(bare, command):
    bare.config_file.write_text("web:\n  disabled_families: [gpunode_link_upp]\n")
    for path, message in {
        bare.config_file: ":2: web.disabled_families is 'gpunode_link_upp', but must be a metric family; the nearest "
        "is gpunode_link_up",
        bare.folder / "absent.yaml": ": cannot read the file: No such file or directory",
    }.items():
        done = bare.call(*command, path)
        assert (done.returncode, done.stdout, done.stderr) == (2, "", f"gpunode-exporter: {path}{message}\n")
