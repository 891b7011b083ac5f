"""Real Helm, and a real API server and DaemonSet controller with RBAC on. kubernetes_node.py adds a kubelet."""

import json
import os
import re
import subprocess
from contextlib import closing, contextmanager

import yaml

from tests.rigs.exporter import eventually
from tests.rigs.prometheus import free_address
from tests.rigs.tools import ROOT, conda_package, run

CHART = ROOT / "deploy/helm/gpunode-exporter"
PLATFORMS = ROOT / "deploy/helm/values"
REMEDIATION = ROOT / "deploy/remediation"
SERVICE_ADDRESS = "10.96.0.1"


def manual_command(words):
    """Returns the first command of the Kubernetes guide with these words, and its indented lines and `done`."""
    manual = (ROOT / "docs/guides/kubernetes.md").read_text()
    blocks = "".join(re.findall(r"(?s)```sh\n(.*?)```", manual))
    return re.search(rf"(?m)^.*{re.escape(words)}.*(\n(  .*|done))*", blocks)[0]


class UniqueKeyLoader(yaml.SafeLoader):
    """This loader refuses a key that is given twice, of which others keep the last."""

    def construct_mapping(self, node, deep=False):
        keys = [key.value for key, _ in node.value]
        assert len(keys) == len(set(keys)), f"rendered twice: {keys}"
        return super().construct_mapping(node, deep)


class Cluster:
    """Runs helm and kubectl with a home and a kubeconfig of its own."""

    def __init__(self, folder, enter=()):
        self._folder, self._enter, self._servers = folder, enter, []
        self.tools = conda_package("kubernetes-server", "kubernetes-client", "kubernetes-helm", "etcd") / "bin"
        self._environment = {
            "PATH": f"{self.tools}:{os.environ['PATH']}",
            "HOME": str(folder),
            "KUBECONFIG": str(folder / "config"),
        }

    def start(self, name, *command):
        """Starts a server, which logs to NAME.log and ends with the cluster."""
        with (self._folder / f"{name}.log").open("w") as log:
            self._servers.append(subprocess.Popen([*self._enter, *command], cwd=self._folder, stdout=log, stderr=log))
        return self._servers[-1]

    def start_tool(self, command):
        program, *flags = command.split()
        return self.start(program, self.tools / program, *flags)

    def close(self):
        for server in reversed(self._servers):
            server.kill()
            server.wait()

    def shell(self, script):
        return self.call("sh", "-ec", script)

    def call(self, program, *arguments, check=True, **options):
        command = [*self._enter, program, *arguments]
        done = subprocess.run(command, env=self._environment, capture_output=True, text=True, check=False, **options)
        assert done.returncode == 0 or not check, done.stderr + done.stdout
        return done

    def helm(self, *arguments, values=None, check=True):
        return self.call("helm", *arguments, "--values=-", input=json.dumps(values or {}), check=check)

    def create(self, *objects, flags=(), check=True):
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        return self.call("kubectl", "create", *flags, "-f", "-", input=listed, check=check)

    def get(self, *arguments):
        return json.loads(self.call("kubectl", "get", *arguments, "-o", "json").stdout)

    def render(self, *flags, chart=CHART, **values):
        """The chart's objects by kind, once the API server has accepted them."""
        text = self.helm("template", "gpus", chart, *flags, values=values).stdout
        objects = list(filter(None, yaml.load_all(text, UniqueKeyLoader)))
        assert "Warning" not in self.create(*objects, flags=["--dry-run=server", "--validate=strict"]).stderr
        return {it["kind"]: it for it in objects}

    def add_namespace(self, name, level):
        labels = {"pod-security.kubernetes.io/enforce": level}
        self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
        eventually(lambda: self.get("serviceaccounts", "-n", name)["items"], 90)


@contextmanager
def running_cluster(folder, enter=(), node_address=None):
    """Yields a cluster on loopback. With `enter` it runs in a node's own namespaces, where its pods can reach it."""
    etcd, peers, api = (free_address() for _ in range(3))
    host, port = api.split(":")
    listen_address = host
    controllers = "daemonset,serviceaccount"
    if enter:
        # On this port, pods reach the first service address with no proxy.
        host, port, listen_address = node_address, 443, "0.0.0.0"
        controllers += ",root-ca-cert-publisher,garbagecollector"
    run("openssl", "genrsa", "-out", folder / "key", "2048")
    (folder / "tokens").write_text("secret,admin,1,system:masters\n")
    server = {"server": f"https://{host}:{port}", "certificate-authority": str(folder / "apiserver.crt")}
    config = {
        "current-context": "c",
        "clusters": [{"name": "c", "cluster": server}],
        "users": [{"name": "c", "user": {"token": "secret"}}],
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}],
    }
    (folder / "config").write_text(json.dumps(config))
    with closing(Cluster(folder, enter)) as cluster:
        cluster.start_tool(
            f"etcd --unsafe-no-fsync --listen-client-urls=http://{etcd} --advertise-client-urls=http://{etcd}"
            f" --listen-peer-urls=http://{peers}"
        )
        api_server_command = (
            f"kube-apiserver --etcd-servers=http://{etcd} --bind-address={listen_address}"
            f" --secure-port={port} --advertise-address={host} --endpoint-reconciler-type=none"
            " --cert-dir=. --token-auth-file=tokens --service-account-key-file=key"
            " --service-account-signing-key-file=key --service-account-issuer=test"
            " --service-cluster-ip-range=10.96.0.0/24 --allow-privileged"
            " --authorization-mode=RBAC --kubelet-preferred-address-types=InternalIP"
            # No controller would take this plugin's not-ready taint off a new node.
            " --disable-admission-plugins=TaintNodesByCondition"
        )

        def start_api_server():
            cluster.api_server = cluster.start_tool(api_server_command)
            eventually(lambda: cluster.call("kubectl", "get", "namespace", "default", check=False).returncode == 0, 90)

        cluster.api_address, cluster.ca_file = f"{host}:{port}", folder / "apiserver.crt"
        cluster.start_api_server = start_api_server
        start_api_server()
        cluster.start_tool(
            "kube-controller-manager --kubeconfig=config --secure-port=0 --leader-elect=false"
            f" --controllers={controllers} --root-ca-file=apiserver.crt"
        )
        cluster.create(*map(_definition_that_accepts_any_spec, ("ServiceMonitor", "PrometheusRule")))
        cluster.call("kubectl", "wait", "--for=condition=Established", "crd", "--all", "--timeout=90s")
        yield cluster


def _definition_that_accepts_any_spec(kind):
    """The Prometheus operator's own definitions are not at hand."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.lower()}s.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }
