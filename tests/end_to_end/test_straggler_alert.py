"""The alert for a GPU that runs slower than its siblings, and its look-alikes."""

from tests.end_to_end.rules import busy_gpus, minutes, promtool_annotation_test, promtool_test

SLOW = busy_gpus("A", megahertz=1200)
SIBLINGS = busy_gpus("BCDEFGH")
EVER_FIRED = 'count_over_time(ALERTS{alertname="GpuStraggler", alertstate="firing"}[2h])'


def a_job(gpus, start, end):
    """Idle before and after it."""
    return busy_gpus(
        gpus,
        megahertz=minutes((345, 0, 61), (1900, start, end)),
        watts=minutes((70, 0, 61), (690, start, end)),
        busy=minutes((0, 0, 61), (1, start, end)),
    )


def scraped_twice(label, slow_gpus, others):
    series = {}
    for value in "12":
        series |= busy_gpus(slow_gpus, megahertz=1200, labels=f'{label}="{value}", ')
        series |= busy_gpus(others, labels=f'{label}="{value}", ')
    return series


def dies(megahertz, busy=(1,) * 8, *, partitioned=False):
    """Returns the series of GPU A's dies."""
    series = {'gpunode_gpu_partition_info{gpu="A", partition="0"}': 1} if partitioned else {}
    for die, clock in enumerate(megahertz):
        series[f'gpunode_gpu_die_clock_hertz{{gpu="A", die="{die}"}}'] = clock * 1e6
    for die, ratio in enumerate(busy):
        series[f'gpunode_gpu_die_utilization_ratio{{gpu="A", die="{die}"}}'] = ratio
    return series


ONE_SLOW_DIE = [2100] * 7 + [525]
ALL_BUSY = busy_gpus("A") | SIBLINGS


def test_a_slow_die_names_its_gpu_once(tmp_path):
    nodes = [
        ALL_BUSY | dies(ONE_SLOW_DIE),
        busy_gpus("A") | dies(ONE_SLOW_DIE),
        busy_gpus("A") | dies(ONE_SLOW_DIE, busy=()),
        busy_gpus("A", busy=0.35) | dies(ONE_SLOW_DIE, [0.25] * 7 + [1]),
        busy_gpus("A", busy=0.5) | dies([130] * 4 + ONE_SLOW_DIE[4:], [0] * 4 + [1] * 4, partitioned=True),
        ALL_BUSY | dies([2100] + [525] * 7),
    ]
    expected = {'count(ALERTS{gpu="A", model="H100", alertstate="firing"})': 1, f"count({EVER_FIRED})": 1}
    assert "SUCCESS" in promtool_test(tmp_path, [(series, expected) for series in nodes])


def test_the_summary_names_the_slow_die_and_why_it_is_slow(tmp_path):
    node = busy_gpus("A") | dies(ONE_SLOW_DIE)
    hot = {'gpunode_gpu_die_throttle_seconds_total{gpu="A", die="7", reason="thermal"}': "0+60x60"}
    labels = {"instance": "n1", "gpu": "A", "model": "H100"}
    opening = "Die 7 of GPU A on n1 runs at 25% of its siblings' clock. Likely cause: "
    cases = [
        (node | hot, "GpuStraggler", labels, opening + "the die is throttled by thermal"),
        (node, "GpuStraggler", labels, opening + "none reported; see whether its clocks are locked"),
    ]
    assert "SUCCESS" in promtool_annotation_test(tmp_path, "summary", cases, eval_time="16m")


def test_look_alikes_are_never_named(tmp_path):
    look_alikes = {
        "an idle GPU": busy_gpus("A", megahertz=345, watts=70, busy=0) | SIBLINGS,
        "an ordinary spread": busy_gpus("A", megahertz=1700) | SIBLINGS,
        "three busy GPUs": SLOW | busy_gpus("BC") | busy_gpus("DEFGH", megahertz=1980, watts=120, busy=0),
        "a slower model": busy_gpus("A", megahertz=1410, watts=400, model="A100") | SIBLINGS,
        "four of each model": busy_gpus("ABCD", megahertz=1100, watts=400, model="A100") | busy_gpus("EFGH"),
        "more work": SLOW | busy_gpus("BCDEFGH", watts=500),
        "a job that starts late and ends early": a_job("A", 13, 41) | a_job("BCDEFGH", 5, 55),
        "a short dip": busy_gpus("A", megahertz=minutes((1900, 0, 61), (1200, 20, 30))) | SIBLINGS,
        "no power": busy_gpus("A", megahertz=1200, watts=None) | SIBLINGS,
        "no clock": busy_gpus("A", megahertz=None) | SIBLINGS,
        "no utilisation, as with MIG": busy_gpus("A", megahertz=1200, busy=None) | SIBLINGS,
        "partitions": SLOW | SIBLINGS | {'gpunode_gpu_partition_info{gpu="A", partition="0"}': 1},
        "an idle partition": ALL_BUSY | dies([130] + [2100] * 7, [0] + [1] * 7, partitioned=True),
        "idle partitions at full clock": ALL_BUSY | dies([1500] + [2100] * 7, [1] + [0] * 7, partitioned=True),
        "partitions with no utilisation": ALL_BUSY | dies(ONE_SLOW_DIE, (), partitioned=True),
        "an idle card's dies": busy_gpus("A", busy=0) | SIBLINGS | dies(ONE_SLOW_DIE, [0] * 8),
        "an idle card with no utilisation by die": busy_gpus("A", busy=0) | SIBLINGS | dies(ONE_SLOW_DIE, ()),
        "an ordinary spread of dies": ALL_BUSY | dies([1750] + [1900] * 7),
        "it stops answering": busy_gpus("A", megahertz=minutes((1200, 0, 10))) | SIBLINGS,
        "the siblings are another node's": SLOW | busy_gpus("BCDEFGH", labels='instance="n2", '),
        "three GPUs from two replicas": scraped_twice("replica", "A", "BC"),
        "three GPUs in two jobs": scraped_twice("job", "A", "BC"),
    }
    cases = [(series, {f"count({EVER_FIRED}) or vector(0) # {name}": 0}) for name, series in look_alikes.items()]
    assert "SUCCESS" in promtool_test(tmp_path, cases)


def test_only_the_slow_gpu_is_named_once_for_each_scrape_of_it(tmp_path):
    other_model = busy_gpus("WXYZ", megahertz=1100, watts=400, model="A100")
    nodes = [
        (SLOW | SIBLINGS, 1),
        (SLOW | busy_gpus("BCD") | busy_gpus("EFGH", megahertz=345, watts=70, busy=0), 1),
        (SLOW | busy_gpus("BCD") | other_model, 1),
        (busy_gpus("A", megahertz=1200, watts=400) | a_job("BCDEFGH", 20, 61), 1),
        ({name: value for name, value in (SLOW | SIBLINGS).items() if "gpu_info" not in name}, 1),
        (SLOW | SIBLINGS | {'gpunode_gpu_info{gpu="A", model="H100", driver_version="2"}': 1}, 1),
        (scraped_twice("replica", "A", "BCD"), 2),
        (scraped_twice("job", "A", "BCD"), 2),
    ]
    named = 'count(ALERTS{gpu="A", severity="warning", alertstate="firing"})'
    assert "SUCCESS" in promtool_test(tmp_path, [(it, {named: n, f"count({EVER_FIRED})": n}) for it, n in nodes])


def test_the_summary_gives_the_likely_cause(tmp_path):
    def throttled(reason):
        return {f'gpunode_gpu_throttle_active{{gpu="A", reason="{reason}"}}': 1}

    usual = SLOW | SIBLINGS | {'gpunode_gpu_throttle_active{gpu="A", reason="power_brake"}': 0}
    for gpu in "ABCDEFGH":
        usual[f'gpunode_gpu_power_limit_watts{{gpu="{gpu}"}}'] = 700
        usual[f'gpunode_gpu_temperature_celsius{{gpu="{gpu}", sensor="hotspot"}}'] = 70
    capped = throttled("power_cap")
    causes = {
        "throttled by software_thermal": capped | throttled("software_thermal"),
        "throttled by socket_thermal": throttled("socket_thermal"),
        "a lower power limit, of 400 W": capped | {'gpunode_gpu_power_limit_watts{gpu="A"}': 400},
        "15 °C hotter than they are": capped | {'gpunode_gpu_temperature_celsius{gpu="A", sensor="hotspot"}': 85},
        "at its power cap, by heavier work or a less efficient chip": capped,
        "none reported; see whether its clocks are locked": {},
    }
    labels = {"instance": "n1", "gpu": "A", "model": "H100"}
    opening = "GPU A on n1 runs at 63.16% of its siblings' clock. Likely cause: "
    cases = [(usual | series, "GpuStraggler", labels, opening + cause) for cause, series in causes.items()]
    assert "SUCCESS" in promtool_annotation_test(tmp_path, "summary", cases, eval_time="16m")
