"""The chart, its platforms' values and the detector's patch, against a real control plane."""

import json
import os
import shutil
import subprocess

import pytest
import yaml

from tests.end_to_end.rules import ALERTS
from tests.released.facts import facts_by_release
from tests.rigs import detector
from tests.rigs.exporter import eventually
from tests.rigs.kubernetes import CHART, PLATFORMS, REMEDIATION, running_cluster
from tests.rigs.namespace import require_root
from tests.rigs.tools import ROOT, prometheus_program, require, run

CLIENT = "nvidia.com/gpu.deploy.client"
PRESENT = {"nvidia.com/gpu.present": "true"}
STATE = "/var/lib/gpunode-exporter"
RESTRICTED = f"--values={PLATFORMS}/restricted.yaml"
# For each platform: its files, the Pod Security level that they state, and the labels and the taint of a GPU node.
PLATFORM_NODES = {
    "gpu-operator": (["gpu-operator"], "privileged", PRESENT | {CLIENT: "true"}, "nvidia.com/gpu=present"),
    "nri": (["gpu-operator", "gpu-operator-nri"], "privileged", PRESENT, "nvidia.com/gpu=present"),
    "gke": (["gke"], "privileged", {"cloud.google.com/gke-accelerator": "nvidia-l4"}, "nvidia.com/gpu=present"),
    "eks": (["eks"], "privileged", PRESENT, "nvidia.com/gpu=true"),
    "aks": (["aks"], "privileged", {"kubernetes.azure.com/accelerator": "nvidia"}, "sku=gpu"),
    "openshift": (["openshift"], "privileged", PRESENT, "nvidia.com/gpu="),
    "eks-restricted": (["eks", "restricted"], "restricted", PRESENT, "nvidia.com/gpu=true"),
    "openshift-restricted": (["openshift", "restricted"], "restricted", PRESENT, "nvidia.com/gpu="),
    "amd": (["amd-gpu-operator"], "privileged", {"feature.node.kubernetes.io/amd-gpu": "true"}, "amd-gpu-unhealthy="),
}


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def cluster(control_plane):
    yield control_plane
    control_plane.call("kubectl", "delete", "daemonsets,nodes,runtimeclasses", "--all", "--all-namespaces")


def pod_of(objects):
    return objects["DaemonSet"]["spec"]["template"]["spec"]


def container_of(objects):
    (container,) = pod_of(objects)["containers"]
    assert container["name"] == "exporter"
    return container


def node(name, labels, taint=None):
    key, _, value = (taint or "").partition("=")
    spec = {"taints": [{"key": key, "value": value, "effect": "NoSchedule"}] if taint else []}
    return {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels}, "spec": spec}


def add_runtime_class(cluster):
    cluster.create(
        {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "nvidia"}, "handler": "nvidia"}
    )


def wait_for_pods(cluster, namespace, nodes):
    """Until the controller wants a pod on these nodes alone, and each has been admitted."""

    def placed():
        (daemon_set,) = cluster.get("daemonsets", "-n", namespace)["items"]
        required = "requiredDuringSchedulingIgnoredDuringExecution"
        terms = [
            pod["spec"]["affinity"]["nodeAffinity"][required]["nodeSelectorTerms"][0]
            for pod in cluster.get("pods", "-n", namespace)["items"]
        ]
        found = sorted(term["matchFields"][0]["values"][0] for term in terms)
        return (daemon_set["status"]["desiredNumberScheduled"], found) == (len(nodes), sorted(nodes))

    eventually(placed)


def assert_sees_all_that_the_verdict_needs(objects):
    pod, container = pod_of(objects), container_of(objects)
    health = yaml.safe_load(objects["ConfigMap"]["data"]["config.yaml"])["health"]
    assert health == {"read_kernel_log": True, "drop_capabilities": True, "state_dir": STATE}
    assert container["securityContext"]["privileged"]
    assert container["securityContext"]["runAsUser"] == 0
    assert {"name": "state", "hostPath": {"path": STATE, "type": "DirectoryOrCreate"}} in pod["volumes"]
    assert pod["hostNetwork"]
    assert {"name": "NVIDIA_DRIVER_CAPABILITIES", "value": "compute,utility"} in container["env"]


def test_the_defaults_see_all_that_the_verdict_needs_and_have_no_rights(cluster):
    objects = cluster.render()
    assert_sees_all_that_the_verdict_needs(objects)
    assert set(objects) == {"ConfigMap", "DaemonSet", "Service"}
    assert not pod_of(objects)["automountServiceAccountToken"]


def test_the_pod_runs_under_the_taints_of_each_controller_in_the_manual(cluster):
    rule = yaml.safe_load((REMEDIATION / "node-readiness-controller.yaml").read_text())
    taints = [
        rule["spec"]["taint"],
        {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"},
        {"key": "karpenter.sh/disrupted", "effect": "NoSchedule"},
        {"key": "amd-gpu-unhealthy", "value": "GPUNeedsReboot", "effect": "NoSchedule"},
        {"key": "remediation.medik8s.io/self-node-remediation", "effect": "NoSchedule"},
        {"key": "medik8s.io/remediation", "value": "self-node-remediation", "effect": "NoExecute"},
        {"key": "node.kubernetes.io/out-of-service", "value": "nodeshutdown", "effect": "NoExecute"},
    ]
    cluster.add_namespace("tainted", "privileged")
    cluster.create(node("sick", {}) | {"spec": {"unschedulable": True, "taints": taints}})
    cluster.helm("install", "gpus", CHART, "-n", "tainted", "--set=vendor=amd")
    wait_for_pods(cluster, "tainted", ["sick"])


def test_each_controllers_example_names_conditions_that_the_pod_may_write(cluster):
    examples = {path.stem: yaml.safe_load(path.read_text()) for path in REMEDIATION.iterdir()}
    policy = cluster.render(**examples.pop("karpenter"))["ValidatingAdmissionPolicy"]
    writable = json.loads(policy["spec"]["variables"][0]["expression"])
    assert "AcceleratedHardwareReady" in writable
    workflows = yaml.safe_load(examples.pop("amd-gpu-operator")["data"]["workflow"])
    named = [workflow["nodeCondition"] for workflow in workflows]
    named += [item["type"] for item in examples.pop("node-health-check")["spec"]["unhealthyConditions"]]
    named += [item["type"] for item in examples.pop("node-readiness-controller")["spec"]["conditions"]]
    assert examples == {}
    assert set(named) == set(writable) - {"AcceleratedHardwareReady"}


@pytest.mark.parametrize(
    ("repository", "is_warned"), [("gpunode-exporter", True), ("team/gpus", True), ("images.example/gpus", False)]
)
def test_the_notes_warn_of_an_image_with_no_registry(control_plane, repository, is_warned):
    flags = ["--dry-run=client", f"--set=image.repository={repository}"]
    assert ("names no registry" in control_plane.helm("install", "notes", CHART, *flags).stdout) == is_warned


@pytest.mark.parametrize(
    ("host_network", "expected"), [(False, {"maxSurge": 1, "maxUnavailable": 0}), (True, {"maxUnavailable": "10%"})]
)
def test_there_is_no_surge_on_the_hosts_network(control_plane, host_network, expected):
    objects = control_plane.render(hostNetwork=host_network, rollingUpdate={"maxSurge": 1})
    assert objects["DaemonSet"]["spec"]["updateStrategy"]["rollingUpdate"] == expected


def test_every_values_file_is_tested():
    tested = {name for files, *_ in PLATFORM_NODES.values() for name in files}
    assert tested == {path.stem for path in PLATFORMS.iterdir()}


@pytest.mark.parametrize("platform", PLATFORM_NODES)
def test_a_platforms_pod_is_admitted_on_its_gpu_nodes_alone(cluster, platform):
    files, level, labels, taint = PLATFORM_NODES[platform]
    if platform in ("gpu-operator", "openshift", "openshift-restricted"):
        add_runtime_class(cluster)
    cluster.add_namespace(platform, level)
    cluster.create(
        node("gpu", labels, taint), node("cpu", {}), node("upgrading", labels, "amd-gpu-driver-upgrade=true")
    )
    flags = [f"--values={PLATFORMS / name}.yaml" for name in files]
    objects = cluster.render(*flags)
    if level == "privileged":
        assert_sees_all_that_the_verdict_needs(objects)
    cluster.helm("install", "gpus", CHART, "-n", platform, *flags)
    wait_for_pods(cluster, platform, ["gpu"])


@pytest.mark.parametrize("vendor", ["amd", "nvidia"])
def test_the_restricted_values_are_admitted_and_say_what_they_cannot_see(cluster, bare, vendor):
    namespace, name = f"only-{vendor}", "gpus-gpunode-exporter"
    add_runtime_class(cluster)
    cluster.add_namespace(namespace, "restricted")
    cluster.create(node("gpu", {}))
    extras = "serviceMonitor.enabled=true,prometheusRule.enabled=true,dashboards.enabled=true,webConfigSecret=web"
    flags = ["-n", namespace, RESTRICTED, f"--set=vendor={vendor},{extras},config.health.expected_gpus=8"]
    notes = cluster.helm("install", "gpus", CHART, *flags).stdout
    assert all(words in notes for words in ("kernelLog=true", "stateHostPath=", "RDMA"))
    wait_for_pods(cluster, namespace, ["gpu"])

    def get(kind, suffix=""):
        return cluster.get(kind, name + suffix, "-n", namespace)

    container = container_of({"DaemonSet": get("daemonset")})
    assert "gpu" not in str(container["resources"])
    assert "runAsUser" not in container["securityContext"]
    bare.config_file.write_text(get("configmap")["data"]["config.yaml"])
    settings = yaml.safe_load(bare.run("check-config", bare.config_file).stdout)
    assert [it for it in ("amd", "nvidia") if settings[it]["enabled"]] == [vendor]
    assert settings["health"]["expected_gpus"] == 8
    alerts = yaml.safe_load((ROOT / "deploy/prometheus/alerts.yml").read_text())["groups"][:2]
    for rule in (rule for group in alerts for rule in group["rules"]):
        rule["annotations"]["runbook_url"] = rule["annotations"]["runbook"]
    assert get("prometheusrule")["spec"]["groups"][:2] == alerts
    dashboards = get("configmap", "-dashboards")["data"]
    for path in ROOT.glob("grafana/dashboards/*.json"):
        assert json.loads(dashboards[f"gpunode-{path.name}"]) == json.loads(path.read_text())
    # kubectl apply copies the ConfigMap into an annotation, and Kubernetes allows 256 KiB for that.
    assert len(json.dumps(dashboards)) < 240 * 1024

    more = f"--set=kernelLog=true,owners.kubelet=true,owners.processes=true,hostNetwork=true,stateHostPath={STATE}"
    notes = cluster.helm("upgrade", "gpus", CHART, *flags, more).stdout
    assert not any(words in notes for words in ("kernelLog", "stateHostPath", "RDMA", "WARNING"))
    notes = cluster.helm("upgrade", "gpus", CHART, *flags, more, "--set=podSecurityContext.runAsUser=1000").stdout
    assert notes.count("WARNING") == 2


def test_the_pod_leaves_for_a_driver_upgrade_and_keeps_to_the_users_affinity(cluster):
    add_runtime_class(cluster)
    cluster.add_namespace("upgrades", "privileged")
    terms = [{"matchExpressions": [{"key": "pool", "operator": "In", "values": [pool]}]} for pool in "ab"]
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}
    cluster.create(
        node("new-operator", {"pool": "a", CLIENT: "true"}),
        node("old-operator", {"pool": "b"}),
        node("paused", {"pool": "b", CLIENT: "paused-for-mig-change"}),
        node("elsewhere", {"pool": "c", CLIENT: "true"}),
    )
    cluster.helm("install", "gpus", CHART, "-n", "upgrades", values={"affinity": affinity})
    wait_for_pods(cluster, "upgrades", ["new-operator", "old-operator"])
    for value, nodes in (("paused-for-driver-upgrade", []), ("true", ["new-operator"])):
        cluster.call("kubectl", "label", "--overwrite", "node", "new-operator", f"{CLIENT}={value}")
        # A node's change wakes the controller only for pods that a scheduler has bound, and there is none here.
        cluster.call("kubectl", "annotate", "--overwrite", "daemonsets", "--all", "-n", "upgrades", f"wake={value}")
        wait_for_pods(cluster, "upgrades", ["old-operator", *nodes])
    assert pod_of(cluster.render(affinity=affinity, nvidia={"leaveForDriverUpgrades": False}))["affinity"] == affinity


def test_a_users_lists_and_maps_are_merged_and_win(cluster):
    objects = cluster.render(
        extraEnv=[{"name": "NVIDIA_VISIBLE_DEVICES", "value": "0"}],
        extraVolumes=[{"name": "scratch", "emptyDir": {"medium": "Memory"}}],
        extraHostVolumes=[{"name": "bin", "hostPath": "/opt/bin"}],
        extraConfigMapVolumes=[{"name": "map", "configMap": {"name": "map"}}],
        volumes=[{"name": "mine", "emptyDir": {}}],
        extraVolumeMounts=[{"name": "mine", "mountPath": "/tmp/"}],
        volumeMounts=[{"name": "bin", "mountPath": "/opt/bin"}],
        tolerations=[{"key": "nvidia.com/gpu", "value": "a"}, {"key": None, "operator": "Exists"}],
        arguments=["--config.file", "/mine.yaml", "--log.level=debug"],
        podLabels={"tier": 1, "app.kubernetes.io/name": "other"},
        podAnnotations={"prometheus.io/port": 19835},
        nodeSelector={"gpu": True},
        livenessProbe={"exec": {"command": ["true"]}},
        readinessProbe={"periodSeconds": 30},
    )
    pod, container = pod_of(objects), container_of(objects)
    assert [(it["name"], it.get("value")) for it in container["env"]] == [
        ("NVIDIA_DRIVER_CAPABILITIES", "compute,utility"),
        ("NODE_NAME", None),
        ("NVIDIA_VISIBLE_DEVICES", "0"),
    ]
    assert sorted(it["name"] for it in pod["volumes"]) == ["bin", "config", "map", "mine", "scratch", "state"]
    assert {"name": "scratch", "emptyDir": {"medium": "Memory"}} in pod["volumes"]
    assert [it["name"] for it in container["volumeMounts"]] == ["config", "state", "scratch", "mine", "bin"]
    tolerated = [toleration["key"] for toleration in pod["tolerations"]]
    assert (tolerated[0], tolerated[-2:]) == ("amd.com/gpu", ["nvidia.com/gpu", None])
    assert container["args"] == ["--config.file", "/mine.yaml", "--log.level=debug"]
    metadata = objects["DaemonSet"]["spec"]["template"]["metadata"]
    assert (metadata["labels"]["tier"], pod["nodeSelector"]) == ("1", {"gpu": "true"})
    assert set(metadata["annotations"]) == {
        "checksum/config",
        "kubectl.kubernetes.io/default-container",
        "prometheus.io/port",
    }
    assert container["livenessProbe"] == {"exec": {"command": ["true"]}, "timeoutSeconds": 5}
    assert (container["readinessProbe"]["httpGet"]["path"], container["readinessProbe"]["periodSeconds"]) == (
        "/-/ready",
        30,
    )

    bare = cluster.render(defaultTolerations=False, livenessProbe=None, runtimeClassName="", service={"enable": False})
    assert (pod_of(bare)["tolerations"], pod_of(bare).get("runtimeClassName")) == ([], None)
    assert ("livenessProbe" in container_of(bare), "Service" in bare) == (False, False)


def test_names_accounts_and_ports(cluster):
    cluster.add_namespace("other", "privileged")
    objects = cluster.render(
        fullnameOverride="full",
        nameOverride="short",
        namespaceOverride="other",
        serviceAccount={"create": True, "name": "watcher", "annotations": {"role": "reader"}},
        service={"type": "NodePort", "port": 9400},
        hostPort=True,
        owners={"kubelet": True},
        kubeletPath="/data/kubelet/pod-resources",
    )
    assert {(it["metadata"]["namespace"], it["metadata"]["name"]) for it in objects.values()} == {
        ("other", "full"),
        ("other", "watcher"),
    }
    assert objects["Service"]["spec"]["selector"]["app.kubernetes.io/name"] == "short"
    assert pod_of(objects)["serviceAccountName"] == "watcher"
    assert container_of(objects)["ports"] == [{"name": "metrics", "containerPort": 9400, "hostPort": 9400}]
    assert "--web.listen-address=:9400" in container_of(objects)["args"]
    assert "/data/kubelet/pod-resources" in str(pod_of(objects)["volumes"])
    both = {"web": {"listen_address": [":9400", "0.0.0.0:19835"]}}
    existing = cluster.render(serviceAccount={"name": "theirs"}, config=both)
    assert (pod_of(existing)["serviceAccountName"], "ServiceAccount" in existing) == ("theirs", False)
    assert "hostPort" not in container_of(existing)["ports"][0]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"securityContext": {"runAsUser": None}}, {"runAsUser": None, "runAsNonRoot": True}),
        ({"securityContext": {"runAsUser": 1000660000}}, {"runAsUser": 1000660000, "runAsNonRoot": True}),
        ({"securityContext": {"runAsUser": 0}}, {"runAsUser": 0, "runAsNonRoot": False}),
        ({"securityContext": {"privileged": True}}, {"privileged": True, "allowPrivilegeEscalation": None}),
        ({"securityContext": {"readOnlyRootFilesystem": False}}, {"readOnlyRootFilesystem": False}),
        ({"securityContext": {"seccompProfile": None}}, {"seccompProfile": None}),
        (
            {"securityContext": {"capabilities": {"add": ["CAP_SYS_ADMIN"]}}},
            {"capabilities": {"add": ["CAP_SYS_ADMIN"], "drop": ["ALL"]}},
        ),
        ({"podSecurityContext": {"seccompProfile": {"type": "Unconfined"}}}, {"seccompProfile": None}),
        ({"podSecurityContext": {"runAsNonRoot": True}, "kernelLog": True}, {"runAsUser": 0, "runAsNonRoot": False}),
        ({"owners": {"kubelet": True}}, {"runAsUser": 0, "privileged": None, "capabilities": {"drop": ["ALL"]}}),
    ],
)
def test_the_security_context_follows_the_users(control_plane, values, expected):
    context = container_of(control_plane.render(RESTRICTED, **values))["securityContext"]
    assert {key: context.get(key) for key in expected} == expected


def test_relabelings_are_one_list(cluster):
    cluster_label, zone_label = ({"targetLabel": name, "replacement": "a"} for name in ("cluster", "zone"))
    job = {"targetLabel": "job", "replacement": "gpunode"}
    monitor = {"enabled": True, "labels": {"a": "1"}, "additionalLabels": {"b": "2"}, "interval": "1m"}
    monitor |= {"endpoint": {"relabelings": [job, cluster_label], "scheme": "https"}, "relabelings": [zone_label]}
    made = cluster.render(serviceMonitor=monitor)["ServiceMonitor"]
    (endpoint,) = made["spec"]["endpoints"]
    targets = [it.get("targetLabel") or it["action"] for it in endpoint.pop("relabelings")]
    assert targets == ["instance", "labeldrop", "job", "cluster", "zone"]
    assert endpoint == {"port": "metrics", "honorLabels": True, "interval": "1m", "scheme": "https"}
    assert made["metadata"]["labels"].items() >= {"a": "1", "b": "2"}.items()
    made = cluster.render(serviceMonitor={"enabled": True, "honorLabels": False})["ServiceMonitor"]
    (endpoint,) = made["spec"]["endpoints"]
    assert (endpoint["honorLabels"], [it["targetLabel"] for it in endpoint["relabelings"]]) == (
        False,
        ["job", "instance"],
    )


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("kernellog=true", "kernellog"),
        ("owners.kublet=true", "kublet"),
        ("serviceMonitor.enable=true", "enable"),
        ("kernelLog=no", "kernelLog"),
        ("vendor=intel", "vendor"),
        ("stateHostPath=/", "stateHostPath"),
        ("stateHostPath=state", "stateHostPath"),
        ("extraEnv.NAME=value", "extraEnv"),
        ("prometheusRule.runbookUrl=https://wiki.example/gpus#top", "runbookUrl"),
        ("service.address=:9400", "must listen on service.port"),
        ("arguments={--web.listen-address,:198350}", "must listen on service.port"),
        ("config.web.listen_address=:9400", "must listen on service.port"),
        ("hostNetwork=true,hostPort=80", "must equal service.port"),
        ("serviceMonitor.enabled=true,service.enable=false", "needs service.enable"),
        ("kernelLog=true,securityContext.runAsNonRoot=true", "cannot go with uid 0"),
        ("securityContext.allowPrivilegeEscalation=false", "add values/restricted.yaml"),
        ("nodeConditions.enable=true", "enable"),
        ("nodeConditions.enabled=true,kernelLog=false", "needs the kernel log"),
        ("nodeConditions.enabled=true,config.health.read_kernel_log=false", "needs the kernel log"),
        ("nodeConditions.enabled=true,securityContext.privileged=false", "security context overrides"),
        ("nodeConditions.enabled=true,podSecurityContext.runAsUser=1000", "security context overrides"),
        ("nodeConditions.enabled=true,stateHostPath=", "set stateHostPath"),
        ("nodeConditions.enabled=true,config.health.state_dir=/tmp/state", "set stateHostPath"),
        ("nodeConditions.enabled=true,serviceAccount.name=default", "other than default"),
        ("nodeConditions.enabled=true,config.kubernetes.ready_condition=Ready", "Kubernetes' own condition"),
    ],
)
def test_a_mistake_is_refused_by_name(control_plane, setting, cause):
    done = control_plane.helm("template", "gpus", CHART, f"--set={setting}", check=False)
    assert (done.returncode, cause in done.stderr) == (1, True)


@pytest.mark.parametrize("key", ["image", "owners", "owners.kubelet", "prometheusRule", "dashboards"])
def test_a_needed_value_that_is_set_to_null_is_named_as_missing(control_plane, key):
    done = control_plane.helm("template", "gpus", CHART, f"--set={key}=null", check=False)
    assert done.returncode == 1
    assert f"missing property '{key.split('.')[-1]}'" in done.stderr


def test_every_alert_links_to_the_sites_runbook_and_prometheus_takes_the_rules(cluster, tmp_path):
    url = "https://wiki.example/view?page=GPU%20runbook&lang=en"
    spec = cluster.render(prometheusRule={"enabled": True, "runbookUrl": url})["PrometheusRule"]["spec"]
    alerts = [rule for group in spec["groups"] for rule in group["rules"] if "alert" in rule]
    links = {rule["alert"]: rule["annotations"]["runbook_url"] for rule in alerts}
    assert links == {name: f"{url}#{name.lower()}" for name in ALERTS}
    (tmp_path / "rules.yml").write_text(yaml.safe_dump(spec))
    assert "SUCCESS" in run(prometheus_program("promtool"), "check", "rules", tmp_path / "rules.yml")


def test_it_works_as_a_subchart(cluster, tmp_path):
    shutil.copytree(CHART, tmp_path / "charts" / CHART.name)
    dependency = {"name": CHART.name, "version": "*", "condition": f"{CHART.name}.enabled"}
    parent = {"apiVersion": "v2", "name": "parent", "version": "1.0.0", "dependencies": [dependency]}
    (tmp_path / "Chart.yaml").write_text(json.dumps(parent))
    values = {"global": {"anything": 1}, CHART.name: {"enabled": True, "vendor": "amd", "image": {"tag": 20260301}}}
    assert container_of(cluster.render(chart=tmp_path, **values))["image"] == "gpunode-exporter:20260301"


def test_the_first_releases_values_alone_give_the_same_objects_as_with_reuse_values(cluster, tmp_path):
    released, chart = facts_by_release()["0.1.0"], shutil.copytree(CHART, tmp_path / "chart")

    def only_released(values, prefix=""):
        return {
            key: only_released(value, f"{prefix}{key}.") if isinstance(value, dict) else value
            for key, value in values.items()
            if f"chart-value {prefix}{key}" in released
        }

    (chart / "values.yaml").write_text(json.dumps(only_released(yaml.safe_load((CHART / "values.yaml").read_text()))))
    values = {name: {"enabled": True} for name in ("serviceMonitor", "prometheusRule")} | {"stateHostPath": STATE}
    objects = cluster.render(chart=chart, **values)
    assert objects == cluster.render(**values)
    # An upgrade cannot change these.
    selector = {"app.kubernetes.io/name": "gpunode-exporter", "app.kubernetes.io/instance": "gpus"}
    assert objects["DaemonSet"]["spec"]["selector"]["matchLabels"] == selector
    assert objects["Service"]["spec"]["clusterIP"] == "None"


def test_the_init_container_hands_the_state_from_any_uid_to_the_next(cluster, tmp_path):
    """Its command runs here, as root with the capabilities that it is given."""
    require_root()
    require("setpriv")
    state, outside = tmp_path / "state", tmp_path / "outside"
    state.mkdir(0o700)
    outside.touch()
    owned = [state]
    for values, uid in (
        ({}, 65534),
        ({}, 65534),
        ({"owners": {"kubelet": True}}, 0),
        ({"podSecurityContext": {"runAsUser": 1000660000}}, 1000660000),
    ):
        (init,) = pod_of(cluster.render(RESTRICTED, stateHostPath="/srv/state", **values))["initContainers"]
        assert (init["securityContext"]["runAsUser"], init["securityContext"]["capabilities"]["add"]) == (0, ["CHOWN"])
        command = [word.replace(STATE, "state") for word in init["command"]]
        run("setpriv", "--bounding-set=-all,+chown", "--inh-caps=-all", *command, cwd=tmp_path)
        assert {path.lstat().st_uid for path in owned} == {uid}
        if owned == [state]:
            owned += [state / "evidence", state / "evidence/card.json", state / "evidence/link"]
            owned[1].mkdir(0o700)
            owned[2].touch(0o600)
            owned[3].symlink_to(outside)
            owned.append(state / "state.json")
            owned[4].touch(0o600)
            for path in owned:
                os.lchown(path, uid, -1)
    assert outside.stat().st_uid == 0


def test_the_detectors_patch_mounts_the_plugin_where_its_config_looks(cluster):
    name = "node-problem-detector"
    template = {"metadata": {"labels": {"app": name}}, "spec": {"containers": [{"name": name, "image": name}]}}
    spec = {"selector": {"matchLabels": {"app": name}}, "template": template}
    cluster.create({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": name}, "spec": spec})
    cluster.call("kubectl", "create", "configmap", "gpunode-check", f"--from-file={detector.FOLDER}")
    cluster.call("kubectl", "patch", "daemonset", name, f"--patch-file={detector.FOLDER}/daemonset-patch.yaml")
    pod = pod_of({"DaemonSet": cluster.get("daemonset", name)})
    (container,), (volume,) = pod["containers"], pod["volumes"]
    folder = container["volumeMounts"][0]["mountPath"]
    files = {f"{folder}/{key}" for key in cluster.get("configmap", volume["configMap"]["name"])["data"]}
    assert {container["args"][0].partition("=")[2], detector.CONFIG["rules"][0]["path"]} <= files
    assert volume["configMap"]["defaultMode"] == 0o555


@pytest.mark.parametrize("name", ["gpunode.json", "gpunode-pod.json"])
def test_a_detector_that_starts_does_not_report_a_sick_node_as_healthy(name):
    assert json.loads((detector.FOLDER / name).read_text())["pluginConfig"]["skip_initial_status"] is True


def test_the_detectors_script_passes_shellcheck():
    require("shellcheck")
    assert subprocess.run(["shellcheck", detector.FOLDER / "gpunode-check"], check=False).returncode == 0
