"""The facts that are learned by running the command, on a simulated NVIDIA node with one daemon."""

import json
import re
import signal
import subprocess
import urllib.error
from contextlib import closing

import yaml

from tests.released.declared import metric_fact, table_rows
from tests.rigs.exporter import COMMAND, eventually
from tests.rigs.files import put
from tests.rigs.nvidia.node import NvidiaNode
from tests.rigs.nvidia.profiles import MIB
from tests.rigs.nvidia.smi import NvidiaSmi
from tests.rigs.slurm_hook import Hook

# The keys of these objects are data, such as addresses and serials, or depend on the machine.
MAPS = {"gpus", "history", "libraries", "cpu_extensions", "flash_attention", "series", "calls", "cufft", "untested"}
SMI_ANSWER = """<nvidia_smi_log><gpu id="00000000:18:00.0"><uuid>{uuid}</uuid>
<fb_memory_usage><total>81559 MiB</total></fb_memory_usage></gpu></nvidia_smi_log>"""
MODEL = {"architectures": ["OwnForCausalLM"], "torch_dtype": "bfloat16", "hidden_size": 64}
MODEL |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}


def observed_facts(folder):
    with closing(NvidiaNode(folder / "node", count=1, cuda=True)) as node:
        node.set(node.addresses[0], {"UtilizationRates": (0, 0), "MemoryInfo": (81559 * MIB, 479 * MIB, 0)})
        gatherers = (commands, mistakes, config_keys, dcgm_metrics, newer_compat_metrics, explain, jit_cache)
        for gather in (*gatherers, hardware_report, daemon):
            yield from gather(node)


def paths(value, path="", maps=MAPS):
    """The dotted path of every field in a JSON value."""
    if isinstance(value, list):
        for item in value:
            yield from paths(item, f"{path}[]", maps)
    elif isinstance(value, dict):
        is_map = path.rpartition(".")[2] in maps or path == "calls.*"
        for key, item in value.items():
            inner = f"{path}.{'*' if is_map else key}".lstrip(".")
            yield inner
            yield from paths(item, inner, maps)


def fields(document, text):
    return {f"json {document} {path}" for path in paths(json.loads(text))}


def exit_code(case, done):
    return f"exit {case}: {done.returncode}"


def commands(node):
    top = node.run("--help").stdout
    yield from flags("(top)", top)
    for command in re.findall(r"^ {4}([a-z][a-z-]*)(?: {2}|$)", top, re.MULTILINE):
        yield f"command {command}"
        yield from flags(command, node.run(command, "--help").stdout)


def flags(command, help_text):
    for invocation in re.findall(r"^ {2}(-\S+(?: \S+)*)", help_text, re.MULTILINE):
        for flag in re.findall(r"(?<!\S)--?\w[\w.-]*", invocation):
            yield f"flag {command} {flag}"
            for choices in re.findall(r"\{(.*?)\}", invocation):
                yield from (f"flag {command} {flag} {choice}" for choice in choices.split(","))


def mistakes(node):
    """One command for each code that a mistake can have, and those whose code a scheduler reads."""
    for command in ("serve", "doctor", "health", "jit-cache", "exec"):
        yield exit_code(f"{command}, bad flag", node.run(command, "--no-such-flag"))
    put(node.folder / "bad.yaml", "no_such_key: 1")
    yield exit_code("check-config, invalid", node.run("check-config", node.folder / "bad.yaml"))
    yield exit_code("exec, not found", node.run("exec", "--", node.folder / "absent"))
    yield exit_code("exec, not executable", node.run("exec", "--", node.folder / "bad.yaml"))
    yield exit_code("exec, command exits with 7", node.run("exec", "--", "sh", "-c", "exit 7"))


def config_keys(node):
    node.configure(jit_cache={"paths": [{"path": str(node.folder), "kind": "cuda", "user": "root"}]})
    done = node.run("check-config", node.config_file)
    yield exit_code("check-config, valid", done)
    yield from (f"config {path}" for path in paths(yaml.safe_load(done.stdout), maps=()))


def dcgm_metrics(node):
    """Their reference has no column of labels, as all have the same ones. Those are taken from a page."""
    done = node.run("metrics", "--demo", node.configure(compat={"dcgm": True}))
    yield exit_code("metrics", done)
    series = re.findall(r"^DCGM_FI_\w+(\{.*\})", done.stdout, re.MULTILINE)
    labels = set(re.findall(r'[{,](\w+)="', "".join(series)))
    yield from (
        metric_fact(row["Name"], row["Type"], labels) for row in table_rows("reference/dcgm-metrics.md", "Name")
    )


def newer_compat_metrics(node):
    """Yields the names of dcgm-exporter 4.9 and of AMD's exporter, and the labels that the series of each share."""
    for row in table_rows("reference/dcgm-metrics.md", "Name in 4.9"):
        yield f"compat dcgm_4_9 {row['Name in 4.9']} {row['Type']}"
    for row in table_rows("reference/amd-metrics.md", "Name"):
        yield f"compat amd {row['Name']} {row['Further labels'].replace(' ', '')}".rstrip()
    text = node.call("metrics", "--demo", node.configure(compat={"dcgm_4_9": True, "amd": True})).stdout
    for key, name in (("dcgm_4_9", "DCGM_FI_DEV_SM_CLOCK_HERTZ"), ("amd", "gpu_health")):
        series = re.findall(rf"^{name}(\{{.*\}})", text, re.MULTILINE)
        for label in re.findall(r'[{,](\w+)="', "".join(series)):
            yield f"compat {key} label {label}"


def explain(node):
    log = node.folder / "dmesg.txt"
    for case, xid in (("a job's Xid", 13), ("a serious Xid", 79)):
        put(log, f"[  100.000000] NVRM: Xid (PCI:0000:18:00): {xid}, text")
        done = node.call("explain", "--json", log)
        yield exit_code(f"explain, {case}", done)
        yield from fields("explain", done.stdout)
    yield exit_code("explain, no such file", node.call("explain", node.folder / "absent"))


def jit_cache(node):
    put(node.folder / "home/.nv/ComputeCache/index", "")
    config = node.configure(jit_cache={"enabled": True, "timeout": 50})
    for percent_busy in (90, 0):
        node.set(node.addresses[0], {"UtilizationRates": (percent_busy, 0)})
        yield from fields("jit-cache", node.run("jit-cache", "--json", "--probe", config).stdout)


def hardware_report(node):
    tool, report = node.folder / "bin/nvidia-smi", node.folder / "report.json"
    put(tool, f"#!/bin/sh\necho '{SMI_ANSWER.format(uuid=node.gpus[node.addresses[0]]['UUID'])}'")
    tool.chmod(0o755)
    node.environment["PATH"] = f"{tool.parent}:{node.environment['PATH']}"
    arguments = ["hardware-report", f"--output={report}", node.configure()]
    yield exit_code("hardware-report, all agree", node.run(*arguments, "--no-cufft"))
    # All the cuFFT experiments would take half a minute. The fourth context means that the first shape is done.
    node.record_calls()
    with subprocess.Popen([COMMAND, *arguments], env=node.environment, stdout=subprocess.DEVNULL) as process:
        try:
            eventually(lambda: len(node.calls("cuDevicePrimaryCtxRetain")) >= 4 or process.poll() is not None, 120)
        finally:
            process.send_signal(signal.SIGINT)
    yield exit_code("hardware-report, interrupted", process)
    yield from fields("hardware-report", report.read_text())


def software(node):
    """Makes Python environments and models, good and bad, and gives the settings that check them."""
    environments = [node.folder / name for name in ("cuda", "hip", "absent")]
    builds = ("cuda = '12.6'\nhip = None", "cuda = None\nhip = '6.4'")
    for environment, build in zip(environments[:2], builds, strict=True):
        packages = environment / "lib/python3.12/site-packages"
        put(environment / "pyvenv.cfg", "home = /usr/bin\ninclude-system-site-packages = false")
        put(packages / "torch/version.py", f"__version__ = '2.9.1'\n{build}")
        put(packages / "torch/lib/libtorch_python.so", b"\x7fELF\0sm_80 sm_90\0")
        put(packages / "flash_attn/__init__.py", "")
        put(packages / "flash_attn_2_cuda.cpython-312-x86_64-linux-gnu.so", "")
    models = [node.folder / name for name in ("whole", "truncated", "absent")]
    header = json.dumps({"weight": {"dtype": "BF16", "shape": [2], "data_offsets": [0, 4]}}).encode()
    for model, weights in zip(models[:2], (bytes(4), b""), strict=True):
        put(model / "config.json", json.dumps(MODEL))
        put(model / "model.safetensors", len(header).to_bytes(8, "little") + header + weights)
    doctor = {"cuda_init": True, "timeout": 50, "python": list(map(str, environments))}
    return {"doctor": doctor, "models": {"paths": list(map(str, models))}}


def daemon(node):
    health = {"state_dir": str(node.folder / "state")}
    server = node.serve(health=health)
    config, url = f"--config.file={node.config_file}", f"--url={server.url}"
    yield from routes(server)

    def surveyed():
        facts = server.health()["node"]
        return facts["host"] and facts["environments"] and facts["models"] and facts["gpus"][0]["cuda"]

    def raise_finding():
        node.log(f"NVRM: Xid (PCI:{node.addresses[0][:-2]}): 95, pid=1, name=job, Uncontained ECC error")
        eventually(lambda: server.health()["findings"])

    def verdicts(case):
        yield exit_code(f"health, {case}", node.run("health", url))
        for caller in ("slurm", "nagios", "npd"):
            yield exit_code(f"health --for {caller}, {case}", node.run("health", url, "--for", caller))
        yield exit_code(f"status, {case}", node.call("status", url))

    yield from verdicts("healthy")
    node.configure(health=health, **software(node))
    server.reload()
    eventually(surveyed)
    yield from verdicts("a failed check and no finding")
    hook = Hook(node.folder / "slurm", server.url)
    hook.settings |= {"SOCKET": node.control_socket, "WAIT": 50}
    hook.environment |= {"SLURM_JOB_ID": "7", "SLURM_JOB_GPUS": "0"}
    yield f"exit slurm-check, Prolog with no finding: {hook.call('prolog')}"
    server.scrape_until(lambda page: page.find("job_info"))
    raise_finding()
    yield exit_code("ack, done", node.run("ack", "--all", config))
    yield exit_code("ack, nothing to end", node.run("ack", "--all", config))
    raise_finding()
    yield from verdicts("a serious Xid")
    yield from fields("/health", json.dumps(server.health()))
    yield from fields("health", node.run("health", "--json", url).stdout)
    done = node.run("doctor", "--json", url, config)
    yield exit_code("doctor, error", done)
    yield from fields("doctor", done.stdout)
    yield from fields("status", node.call("status", "--json", url).stdout)
    yield from records(node, config)
    yield from jobs(node, config)
    yield f"exit slurm-check, Prolog with a serious Xid: {hook.call('prolog')}"
    yield from reset(node, config)
    yield exit_code("pause", node.run("pause", config))
    yield from verdicts("paused")
    yield exit_code("resume", node.run("resume", config))
    yield f"exit serve, SIGTERM: {server.stop()}"
    for entry in server.logs():
        if entry["event"] in ("listening", "check changed"):
            yield from fields("log", json.dumps(entry))


def records(node, config):
    """What `history` and `evidence` give for a GPU that has had findings and acks."""
    address, output = node.addresses[0], node.folder / "evidence.json"
    done = node.run("history", "--json", config)
    yield exit_code("history", done)
    yield from fields("history", done.stdout)
    yield exit_code("history, unknown name", node.run("history", "unknown", config))
    yield exit_code("evidence", node.run("evidence", address, f"--output={output}", config))
    yield from fields("evidence", output.read_text())
    yield exit_code("evidence, unknown name", node.run("evidence", "unknown", f"--output={output}", config))


def jobs(node, config):
    done = node.call("jobs", "--json", config)
    yield exit_code("jobs", done)
    yield from fields("jobs", done.stdout)
    yield exit_code("jobs, unknown id", node.call("jobs", "404", config))


def reset(node, config):
    NvidiaSmi(node)
    yield exit_code("reset, unknown GPU", node.call("reset", "0000:ff:00.0", config))
    yield exit_code("reset, done", node.call("reset", "--all", config))


def routes(server):
    for row in table_rows("reference/commands.md", "Route"):
        try:
            response = server.get(row["Route"])
        except urllib.error.HTTPError as error:
            response = error
        with response:
            yield f"route {row['Route']} {response.status} {response.headers.get_content_type()}"
