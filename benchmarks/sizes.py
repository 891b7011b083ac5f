"""The CPU time of commands, routes and optional features, each on a large input and on a small one."""

import json
import math
import random
import ssl
import threading
import time
from contextlib import ExitStack
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import count

from benchmarks.commands import ServedNode
from benchmarks.cpu import medians_in_turns
from benchmarks.jobs import BETWEEN_JOBS_SECONDS, GPUS, JOB_SECONDS, Accounting
from benchmarks.scrapes import BusyNode, h100s, open_findings, scrape_medians
from benchmarks.servers import SECONDS_BETWEEN_READINGS, give_each_gpu_a_job
from benchmarks.table import Row
from benchmarks.work import work
from exporter.base.clock import current_moment
from exporter.health.history import ENTRIES_PER_GPU
from exporter.health.state import STATE_VERSION, Entry, State
from exporter.health.state_file import StateFile
from exporter.slurm.hook import KERNEL_BOOT_ID
from tests.kubernetes.test_api import make_certificate
from tests.rigs.nvidia.node import NvidiaNode

RUNS = 3
ROUTES = ("/health", "/health.txt", "/")
PAST_FINDINGS = ("xid_serious", "xid_notable", "link_down", "thermal_slowdown", "gpu_unresponsive", "repair_pending")
MONTH_SECONDS = 30 * 86400


def routes(folder, versions):
    """Each request follows a scrape and shares its reading, so only the route's own work is counted."""

    def request_cpu_ms(served, path):
        return served.server.cpu_ms_for(partial(served.server.fetch, path))

    with ExitStack() as stack:
        pair = [ServedNode(stack, folder / name, versions.current, 80) for name in ("sick", "healthy")]
        open_findings(pair[0].node, pair[0].server)
        for path in ROUTES:
            requests = [partial(after_a_scrape, request_cpu_ms, served, path) for served in pair]
            figures = medians_in_turns(requests, RUNS, SECONDS_BETWEEN_READINGS)
            yield Row(f"{path} with 320 findings on 80 GPUs, without the reading, CPU ms", *figures, "no finding")
        runs = [
            partial(after_a_scrape, ServedNode.run, served, "status", served.url_flag, exit_code=code)
            for served, code in zip(pair, (2, 0), strict=True)
        ]
        yield Row("status on the same nodes, CPU ms", *medians_in_turns(runs, RUNS), "no finding")
        sick = pair[0]
        yield Row("ack --all of the 320 findings, once, CPU ms", sick.run("ack", "--all", sick.socket_flag))


def after_a_scrape(measure, served, *arguments, **options):
    work(served.node)
    served.server.scrape_cpu_ms()
    return measure(served, *arguments, **options)


def save_full_history(folder, node):
    """Saves as many findings as the history keeps, which last from a minute to a week and so overlap."""
    chance, entries = random.Random(1), {}
    for address, gpu in node.gpus.items():
        own = []
        for _ in range(ENTRIES_PER_GPU):
            began = time.time() - MONTH_SECONDS * chance.uniform(0.25, 1)
            ending = {"ended_seconds": began + 60 * 10 ** chance.uniform(0, 4), "ended_by": "ack"}
            name = chance.choice(PAST_FINDINGS)
            own.append(Entry("finding", began, address, gpu["Serial"], gpu["UUID"], name, "drain", "text", **ending))
        entries[gpu["UUID"]] = tuple(sorted(own, key=lambda entry: entry.at_seconds))
    assert StateFile(folder).save(State(STATE_VERSION, entries=entries))


def full_history(folder, versions):
    with ExitStack() as stack:
        served_nodes = []
        for gpus in (8, 16):
            state_dir = folder / f"state{gpus}"
            save_full_history(state_dir, NvidiaNode(folder / f"plan{gpus}", count=gpus))
            health = {"state_dir": str(state_dir)}
            served_nodes.append(ServedNode(stack, folder / str(gpus), versions.current, gpus, health=health))
        served_nodes.append(ServedNode(stack, folder / "empty", versions.current))
        runs = [partial(served.run, "history", served.socket_flag) for served in served_nodes]
        of_8, of_16, empty = medians_in_turns(runs, RUNS)
    yield Row("history with 100 findings on each of 8 GPUs, CPU ms", of_8, empty, "an empty history")
    yield Row("history with 100 findings on each of 16 GPUs, CPU ms", of_16, empty, "an empty history")


def save_recent_jobs(folder, jobs):
    """Saves jobs of this boot that end just before now, so that they still have their series."""
    seconds = math.ceil(jobs / len(GPUS)) * (JOB_SECONDS + BETWEEN_JOBS_SECONDS)
    now = current_moment()
    Accounting(folder, KERNEL_BOOT_ID.read_text().strip(), now.at(now.boot_seconds - seconds)).run_jobs(jobs)


def job_records(folder, versions):
    with ExitStack() as stack:
        pair = []
        for jobs in (1000, 1):
            state_dir = folder / f"state{jobs}"
            save_recent_jobs(state_dir, jobs)
            pair.append(ServedNode(stack, folder / str(jobs), versions.current, health={"state_dir": str(state_dir)}))
        runs = [partial(served.run, "jobs", served.socket_flag) for served in pair]
        yield Row("jobs with 1,000 on record, CPU ms", *medians_in_turns(runs, RUNS), "1 job")
        scrapes = [partial(scrape_cpu_ms, served) for served in pair]
        figures = medians_in_turns(scrapes, 2 * RUNS, SECONDS_BETWEEN_READINGS)
        yield Row("A scrape with the series of 512 jobs, CPU ms", *figures, "1 job")
        assert pair[0].server.fetch().count(b"\ngpunode_job_info{") == 512
        job_ids = count(1)
        epilogs = [partial(epilog_cpu_ms, served, job_ids) for served in pair]
        yield Row("An Epilog with 1,000 jobs on record, CPU ms", *medians_in_turns(epilogs, RUNS), "1 job")


def scrape_cpu_ms(served):
    work(served.node)
    return served.server.scrape_cpu_ms()


def epilog_cpu_ms(served, job_ids):
    job_id = next(job_ids)
    served.run_hook("prolog", job_id)
    return served.run_hook("epilog", job_id)


class NodeApi(BaseHTTPRequestHandler):
    """Stands in for an API server that holds one node."""

    def do_GET(self):
        node = {"metadata": {"uid": "uid"}, "status": {"conditions": self.server.conditions}}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(node).encode())

    def do_PATCH(self):
        self.server.conditions = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["status"][
            "conditions"
        ]
        self.do_GET()

    def log_message(self, *_):
        pass


def start_api_server(stack, account):
    account.mkdir(parents=True)
    make_certificate(account)
    (account / "token").write_text("token")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(account / "ca.crt", account / "key")
    api = stack.enter_context(HTTPServer(("127.0.0.1", 0), NodeApi))
    api.socket, api.conditions = tls.wrap_socket(api.socket, server_side=True), []
    threading.Thread(target=api.serve_forever).start()
    stack.callback(api.shutdown)
    return api


def node_conditions(folder, versions):
    with ExitStack() as stack:
        api = start_api_server(stack, folder / "account")
        node = NvidiaNode(folder / "on")
        give_each_gpu_a_job(stack, node)
        node.environment |= {"NODE_NAME": "n1", "KUBERNETES_SERVICE_HOST": "127.0.0.1"}
        node.environment["KUBERNETES_SERVICE_PORT"] = str(api.server_port)
        settings = {"node_conditions": True, "service_account_dir": str(folder / "account")}
        pair = (
            BusyNode(stack, node, versions.current, kubernetes=settings),
            h100s(stack, folder / "off", versions.current),
        )
        yield Row("A scrape of 8 H100s with node conditions, CPU ms", *scrape_medians(pair), "the default")
        yield Row("    private memory, MiB", *(busy.server.memory_mib("uss") for busy in pair), "the default")
        assert api.conditions, "nothing was published"
