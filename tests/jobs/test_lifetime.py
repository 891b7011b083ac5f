"""When a job starts, continues and ends, and which faults it is given."""

import pytest

from exporter.health.state import EventCount
from exporter.jobs.readings import JobFinding
from exporter.owners.readings import AnswerAfterPodChange
from tests.jobs.node import FAILED, UID, WALL_AT_BOOT, A, B, Node, allocated, card, finding, in_pod, slurm, unreadable

ONE = {1: slurm(1)}
KUBELET = {"kubelet_socket": "/nowhere/kubelet.sock"}


def test_a_job_is_charged_from_the_reading_that_listed_its_process_before_its_owner_was_known():
    node = Node()
    node.read(10, card(pids=(1,), joules=100))
    node.read(20, card(pids=(1,), joules=300), owners=ONE)
    assert (node.job(1).gpu_seconds, node.job(1).energy_joules) == (10, 200)
    assert node.job(1).started_seconds == WALL_AT_BOOT + 10


def test_an_ended_job_is_served_for_five_minutes():
    node = Node()
    node.read(0, card(pids=(1,)), owners=ONE)
    node.read(10, card())
    node.read(310, card())
    assert node.served().keys() == {"1"}
    node.read(311, card())
    assert node.served() == {}
    assert node.job(1).ended_seconds == WALL_AT_BOOT + 10


def test_a_job_that_pauses_between_its_steps_has_one_record_and_is_not_charged_for_the_pause():
    node = Node()
    for at, pids in ((0, (1,)), (10, ()), (1000, (1,)), (1010, (1,))):
        node.read(at, card(pids=pids), owners=ONE)
    assert (node.job(1).gpu_seconds, node.job(1).ended_seconds) == (20, None)


def test_the_epilog_ends_a_job_that_stale_sources_still_list_until_a_prolog_starts_it_again():
    node, held = Node(), allocated((A, 1))
    node.read(0, card(pids=(1,)), owners=ONE, hook=held, prolog=held)
    node.read(10, card(pids=(1, 2)), owners=ONE, hook=held, prolog=held)
    final = node.epilog(10, 1)
    node.read(20, card(pids=(1, 2)), owners=ONE | {2: slurm(1)}, prolog=held)
    assert (final.gpu_seconds, final.ended_seconds) == (10, WALL_AT_BOOT + 10)
    assert node.job(1) == final
    node.read(25, card(), hook=held)
    node.read(30, card(), hook=held)
    assert (node.job(1).gpu_seconds, node.job(1).ended_seconds) == (15, None)
    assert node.epilog(31, 2) is None


def test_a_pod_that_the_kubelet_names_late_has_one_record_and_one_series():
    node, owners = Node(**KUBELET), {1: in_pod()}
    for at in (0, 10):
        node.read(at, card(pids=(1,)), owners=owners, kubelet=allocated())
    assert node.served() == {}
    node.read(20, card(pids=(1,)), owners=owners, kubelet=allocated((A, "web")))
    assert node.totals("gpu_seconds") == {"ml/web": 20}


def test_the_kubelets_answer_after_a_change_of_pods_applies_from_the_reading_that_showed_the_change():
    node, old, new, none = Node(**KUBELET), allocated((A, "old")), allocated((A, "new")), allocated()
    node.read(0, card(pids=(1,)), owners={1: in_pod("x")}, kubelet=old)
    node.read(15, card(pids=(2,), joules=100), owners={1: in_pod("x")}, kubelet=old)
    node.read(30, card(joules=800), owners={2: in_pod("y")}, kubelet=new, answer=AnswerAfterPodChange(new))
    node.read(45, card(joules=850), kubelet=none, answer=AnswerAfterPodChange(none))
    assert node.totals("gpu_seconds") == {"ml/old": 15, "ml/new": 15}
    assert node.totals("energy_joules") == {"ml/old": 100, "ml/new": 700}
    assert node.totals("ended_seconds") == {"ml/old": WALL_AT_BOOT + 15, "ml/new": WALL_AT_BOOT + 30}


def test_a_pod_that_was_served_by_its_uid_is_not_counted_again_under_its_name():
    node, owners = Node(**KUBELET), {1: in_pod()}
    for at in (0, 20, 40):
        node.read(at, card(pids=(1,)), owners=owners, kubelet=allocated())
    assert node.served().keys() == {UID}
    for at in (50, 60):
        node.read(at, card(pids=(1,)), owners=owners, kubelet=allocated((A, "web")))
    assert node.totals("gpu_seconds") == {UID: 50, "ml/web": 10}


@pytest.mark.parametrize("pids", [(), (1,)])
def test_a_pod_neither_ends_nor_doubles_while_the_kubelet_fails(pids):
    node = Node(**KUBELET)
    for at, answer in ((0, allocated((A, "web"))), (10, FAILED), (20, FAILED), (30, allocated((A, "web")))):
        node.read(at, card(pids=pids), owners={1: in_pod()}, kubelet=answer)
        assert node.totals("ended_seconds") == {"ml/web": None}
    assert node.job("ml/web").gpu_seconds == 30


@pytest.mark.parametrize(("back_at", "expected"), [(100, [20]), (1000, [10, 10])])
def test_a_pods_name_that_is_used_again_continues_its_series_only_while_that_is_served(back_at, expected):
    node, held = Node(**KUBELET), allocated((A, "db-0"))
    for at, answer in ((0, held), (10, allocated()), (back_at, held), (back_at + 10, held)):
        node.read(at, card(), kubelet=answer)
    assert [record.gpu_seconds for record in node.records()] == expected


def test_jobs_continue_after_a_restart_although_the_surveys_answer_late():
    node, owners = Node(**KUBELET), {1: slurm(1), 2: in_pod("x"), 3: in_pod("y")}
    kubelet = allocated((B, "one"), (B, "two"))
    node.read(0, card(A, pids=(1,)), card(B, pids=(2, 3)), owners=owners, kubelet=kubelet)
    node.restart()
    node.read(1000, card(A, pids=(1,), joules=900), card(B, pids=(2, 3), joules=900), owners=None)
    assert set(node.totals("ended_seconds").values()) == {None}
    node.read(1010, card(A, pids=(1,), joules=1000), card(B, pids=(2, 3), joules=1000), owners=owners, kubelet=kubelet)
    assert node.totals("energy_joules") == {"1": 1000, "ml/one": 500, "ml/two": 500}


@pytest.mark.parametrize("gap", ["restart", "unreadable", "no readings"])
def test_a_gap_is_charged_only_to_a_job_that_held_the_gpu_at_both_ends(gap):
    node, owners = Node(), {pid: slurm(pid) for pid in (1, 2, 3)}
    node.read(0, card(A, pids=(1,)), card(B, pids=(2,)), owners=owners)
    if gap == "restart":
        node.restart()
    elif gap == "unreadable":
        node.read(10, unreadable(A, (1,)), unreadable(B, (2,)), owners=owners)
    end = 500 if gap == "no readings" else 20
    node.read(end, card(A, pids=(1,), joules=700), card(B, pids=(3,), joules=700), owners=owners)
    assert node.totals("gpu_seconds") == {"1": end, "2": 0, "3": 0}
    assert node.totals("energy_joules") == {"1": 700, "2": 0, "3": 0}
    assert node.job(2).ended_seconds == WALL_AT_BOOT


def test_a_job_on_a_lost_gpu_ends_after_five_minutes_or_when_its_allocation_does():
    node = Node(**KUBELET)
    node.read(0, card(A, pids=(1,)), card(B), owners=ONE, kubelet=allocated((B, "web")))
    node.read(10, unreadable(A, (1,)), unreadable(B), owners=ONE, kubelet=allocated())
    assert node.totals("ended_seconds") == {"1": None, "ml/web": WALL_AT_BOOT + 10}
    node.read(311, unreadable(A, (1,)), unreadable(B), owners=ONE, kubelet=allocated())
    assert node.job(1).ended_seconds == WALL_AT_BOOT


def test_a_step_of_the_wall_clock_changes_no_duration():
    node = Node()
    node.read(0, card(pids=(1,)), owners=ONE)
    node.wall_at_boot -= 86400
    node.read(10, card())
    assert node.job(1).gpu_seconds == 10
    assert (node.job(1).started_seconds, node.job(1).ended_seconds) == (node.wall_at_boot, node.wall_at_boot + 10)


def test_a_reboot_ends_every_job_and_one_that_is_requeued_starts_from_zero():
    node = Node()
    for at in (100, 110):
        node.read(at, card(pids=(1,)), owners=ONE)
    node.restart("next boot")
    node.read(5, card())
    assert node.served() == {}
    node.read(200, card(pids=(1,)), owners=ONE)
    assert [(job.gpu_seconds, job.ended_seconds) for job in node.records()] == [(10, WALL_AT_BOOT + 110), (0, None)]


@pytest.mark.parametrize(
    ("fault", "is_hit"),
    [
        (finding("xid_serious", A, 105), True),
        (finding("cuda_unusable", "", 105), True),
        (finding("xid_serious", A, 50, last_seen=105), True),
        (finding("xid_serious", A, 95), False),
        (finding("xid_serious", A, 111), False),
        (finding("xid_serious", B, 105), False),
        (finding("link_down", A, 50, last_seen=105), False),
        (finding("xid_serious", A, 105, predates_exporter=True), False),
    ],
    ids=["its GPU", "the node", "logged again", "before", "after", "another GPU", "still in view", "an old line"],
)
def test_a_job_has_the_faults_from_its_first_reading_to_the_one_that_misses_it(fault, is_hit):
    node = Node()
    node.read(100, card(A, pids=(1,)), card(B), owners=ONE)
    node.read(110, card(A), card(B))
    node.findings = [fault]
    node.read(120, card(A), card(B))
    assert node.job(1).findings == (JobFinding(fault.name, fault.gpu, "reset"),) * is_hit
    assert node.served()["1"].faults == is_hit


def test_a_job_that_an_xid_kills_before_its_second_reading_has_the_xid():
    node = Node()
    node.read(100, card(pids=(1,)))
    # An event announces the last reading again, with the owners that have been found since.
    node.findings = [finding("xid_serious", A, 105)]
    node.read(100, card(pids=(1,)), owners=ONE)
    node.read(115, card(), owners={1: None})
    assert node.job(1).findings == (JobFinding("xid_serious", A, "reset"),)


def test_an_applications_xid_is_recorded_once_for_the_job_that_held_the_gpu_and_is_no_fault():
    node = Node()
    node.read(100, card(A, pids=(1,)), card(B), owners=ONE)
    logged = [(A, "13", 95), (A, "31", 105), (A, "45", 105), (B, "13", 105)]
    node.event_counts = tuple(EventCount(gpu, code, 1, WALL_AT_BOOT + at, at) for gpu, code, at in logged)
    node.read(110, card(A), card(B))
    node.read(120, card(A), card(B))
    assert node.job(1).application_xids == ((A, 31),)
    assert node.served()["1"].faults == 0


def test_an_incident_counts_once_with_its_effects_and_after_it_has_cleared():
    node, cause = Node(), finding("xid_serious", A, 5, events=("79",))
    steps = [[], [cause], [cause, finding("gpu_missing", A, 15)], [], [finding("xid_serious", A, 35)]]
    counts = []
    for number, node.findings in enumerate(steps):
        node.read(10 * number, card(), hook=allocated((A, 1)))
        counts.append(node.served()["1"].faults)
        node.restart()
    assert counts == [0, 1, 1, 1, 2]
    assert [found.name for found in node.job(1).findings] == ["xid_serious", "gpu_missing"]


def test_records_and_series_are_bounded():
    node = Node(max_series=50)
    for job in range(1, 1202):
        node.read(job / 10, card(), hook=allocated((A, job)))
    assert [record.slurm_job for record in node.records()] == [str(job) for job in range(201, 1202)]
    assert node.served().keys() == {str(job) for job in range(1152, 1202)}


def test_a_watched_finding_is_recorded_and_counts_as_a_fault_only_once_it_drains():
    node, counts, actions = Node(), [], []
    for number, action in enumerate(("", "watch", "watch", "drain", "reset", "watch")):
        node.findings = [finding("recovery_action", A, 5, action=action)] if action else []
        node.read(10 * number, card(), hook=allocated((A, 1)))
        counts.append(node.served()["1"].faults)
        actions += [found.action for found in node.job(1).findings]
    assert counts == [0, 0, 0, 1, 1, 1]
    assert actions == ["watch", "watch", "drain", "reset", "reset"]
