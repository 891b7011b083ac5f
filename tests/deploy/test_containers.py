"""The image, the chart and the Compose file."""

import json
import os
import re
import shutil
import subprocess
from contextlib import ExitStack

import pytest
import yaml

from tests.rigs.exporter import Page, eventually
from tests.rigs.prometheus import free_address
from tests.rigs.tools import ROOT, conda_package, require, run

CHART = ROOT / "deploy/helm/gpunode-exporter"


def test_the_image_builds_and_serves_as_a_plain_user(debian_root, wheels, tmp_path):
    require("buildah")
    context = tmp_path / "context"
    shutil.copytree(wheels, context / "dist")
    shutil.copy(ROOT / ".dockerignore", context)
    command = ["env", "BUILDAH_ISOLATION=chroot", "buildah", f"--root={tmp_path}/store", f"--runroot={tmp_path}/run"]
    command += ["--storage-driver=vfs"]
    base = run(*command, "from", "scratch").strip()
    run(*command, "add", "--quiet", base, debian_root, "/")
    run(*command, "commit", "--quiet", "--rm", base, "localhost/base")
    arguments = [
        "--build-arg=BASE=localhost/base",
        "--build-arg=PACKAGES=--no-index --find-links dist gpunode-exporter[kubelet]",
    ]
    run(
        *command,
        "bud",
        "--pull-never",
        *arguments,
        "-f",
        ROOT / "deploy/Containerfile",
        "-t",
        "localhost/built",
        context,
    )
    container, address = run(*command, "from", "--pull-never", "localhost/built").strip(), free_address()
    script = f"id -u; gpunode-exporter --demo --web.listen-address={address} & curl -s --retry 30 --retry-delay 1"
    script += f" --retry-all-errors -f {address}/-/ready >/dev/null; curl -s {address}/metrics; kill $!; wait"
    uid, _, page = run(*command, "run", container, "sh", "-c", script).partition("\n")
    assert (uid, Page(page).value("gpus_usable")) == ("65534", 8)
    shutil.rmtree(tmp_path / "store")


@pytest.fixture
def kubernetes(tmp_path):
    """A real API server with no nodes. It gives a function that runs helm or kubectl."""
    tools = conda_package("kubernetes-server", "kubernetes-client", "kubernetes-helm", "etcd") / "bin"
    etcd, peers, api = (free_address() for _ in range(3))
    run("openssl", "genrsa", "-out", tmp_path / "key", "2048")
    (tmp_path / "tokens").write_text("secret,admin,1,system:masters\n")
    cluster = {"server": f"https://{api}", "certificate-authority": str(tmp_path / "apiserver.crt")}
    config = {"current-context": "c", "clusters": [{"name": "c", "cluster": cluster}]}
    config |= {"users": [{"name": "c", "user": {"token": "secret"}}]}
    (tmp_path / "config").write_text(
        json.dumps(config | {"contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}]})
    )
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "KUBECONFIG": str(tmp_path / "config")}
    commands = [
        f"etcd --unsafe-no-fsync --listen-client-urls=http://{etcd} --advertise-client-urls=http://{etcd}"
        f" --listen-peer-urls=http://{peers}",
        f"kube-apiserver --etcd-servers=http://{etcd} --bind-address=127.0.0.1 --secure-port={api.partition(':')[2]}"
        " --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --cert-dir=. --token-auth-file=tokens"
        " --service-account-key-file=key --service-account-signing-key-file=key --service-account-issuer=test"
        " --service-cluster-ip-range=10.0.0.0/24 --allow-privileged",
    ]

    def call(program, *arguments, check=True, **options):
        done = subprocess.run(
            [tools / program, *arguments], env=environment, capture_output=True, text=True, check=False, **options
        )
        assert done.returncode == 0 or not check, done.stderr
        return done

    with ExitStack() as servers:
        for program, *flags in map(str.split, commands):
            server = servers.enter_context(
                subprocess.Popen([tools / program, *flags], cwd=tmp_path, stderr=subprocess.DEVNULL)
            )
            servers.callback(server.kill)
        eventually(lambda: call("kubectl", "get", "namespace", "default", check=False).returncode == 0, 90)
        yield call


def test_the_chart_installs_for_either_vendor_under_the_restricted_policy(kubernetes, bare):
    # Without the operator's own definitions, these accept any spec.
    for kind in ("ServiceMonitor", "PrometheusRule"):
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        spec = {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
        }
        spec["versions"] = [{"name": "v1", "served": True, "storage": True, "schema": schema}]
        definition = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "spec": spec}
        definition["metadata"] = {"name": f"{kind.lower()}s.monitoring.coreos.com"}
        kubernetes("kubectl", "apply", "-f", "-", input=json.dumps(definition))
    kubernetes("kubectl", "label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted")

    def get(kind, name):
        return json.loads(kubernetes("kubectl", "get", kind, name, "-o", "json").stdout)

    extras = "serviceMonitor.enabled=true,prometheusRule.enabled=true,dashboards.enabled=true,webConfigSecret=web"
    for vendor in ("amd", "nvidia"):
        done = kubernetes(
            "helm", "install", vendor, CHART, f"--set=vendor={vendor},{extras},config.health.expected_gpus=8"
        )
        assert "PodSecurity" not in done.stderr
        (container,) = get("daemonset", f"{vendor}-gpunode-exporter")["spec"]["template"]["spec"]["containers"]
        assert "gpu" not in str(container["resources"])
        bare.config_file.write_text(get("configmap", f"{vendor}-gpunode-exporter")["data"]["config.yaml"])
        settings = yaml.safe_load(bare.run("check-config", bare.config_file).stdout)
        assert [name for name in ("amd", "nvidia") if settings[name]["enabled"]] == [vendor]
        assert settings["health"]["expected_gpus"] == 8

    alerts = yaml.safe_load((ROOT / "deploy/prometheus/alerts.yml").read_text())["groups"][0]
    assert get("prometheusrule", "amd-gpunode-exporter")["spec"]["groups"][0] == alerts
    fleet = get("configmap", "amd-gpunode-exporter-dashboards")["data"]["gpunode-fleet.json"]
    assert fleet == (ROOT / "grafana/dashboards/fleet.json").read_text()
    assert (
        "PodSecurity"
        in kubernetes(
            "helm", "upgrade", "amd", CHART, "--set=vendor=amd,kernelLog=true,owners.kubelet=true,owners.processes=true"
        ).stderr
    )


def test_the_compose_file_names_files_that_exist_and_publishes_on_loopback_alone():
    services = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"].values()
    assert all(
        (ROOT / "deploy" / volume.partition(":")[0]).exists() for it in services for volume in it.get("volumes", ())
    )
    assert all(re.match(r"127\.0\.0\.1:", port) for service in services for port in service["ports"])
