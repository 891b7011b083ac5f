"""Which of an AMD card's values are kept between readings, and what makes the source read them again."""

import pytest

from exporter.config import Config
from exporter.config.schema import Sampling
from exporter.gpus.amd.source import SysfsSource
from exporter.gpus.vendors import AMD_BACKENDS
from tests.rigs.amd.node import AmdNode
from tests.rigs.files import put, put_all


class Card:
    """The first card of a node, read once by a source whose clock the test sets."""

    def __init__(self, node):
        self.node = node
        self.address = node.addresses[0]
        self.device = node.device(self.address)
        self.now = 0
        self.source = SysfsSource(Config(sampling=Sampling(sysfs=str(node.sysfs))), lambda: self.now)
        self.read()

    def read(self):
        return self.source.read(self.address)

    def limits(self):
        gpu = self.read()
        return gpu.temperature_limit_celsius.get(("hotspot", "slowdown")), gpu.pcie_max_width_lanes

    def wait_a_minute(self):
        self.now += 60

    def reset(self):
        self.node.reset(self.address)

    def reload_driver(self):
        self.node.unload_driver()
        self.node.load_driver()

    def change_partitions(self):
        put(self.device / "current_compute_partition", "CPX")

    def forget_answers(self):
        self.source.forget_answers()


@pytest.fixture
def card(make_node):
    return Card(make_node(AmdNode))


@pytest.mark.parametrize(
    "event", [Card.wait_a_minute, Card.reset, Card.reload_driver, Card.change_partitions, Card.forget_answers]
)
def test_limits_are_kept_until(card, event):
    put(card.device / "hwmon/hwmon0/temp2_crit", 90_000)
    put(card.device / "max_link_width", 8)
    assert card.limits() == (100, 16)
    event(card)
    assert card.limits() == (90, 8)


def test_the_daemon_tells_every_amd_backend_to_forget():
    assert [spec.keeps_answers for spec in AMD_BACKENDS["auto"]] == [True, True]


def test_a_limit_that_failed_to_read_is_read_again_at_once(card):
    put(card.device / "max_link_width", "junk")
    card.forget_answers()
    assert card.read().gaps["pcie_max"].reason == "garbage"
    put(card.device / "max_link_width", 16)
    assert card.limits() == (100, 16)


def test_errors_and_the_power_limit_are_never_kept(card):
    card.node.set_ecc(card.address, "umc", uncorrected=2)
    card.node.set_ecc(card.address, "hdp", corrected=3)  # a block that had no file before
    card.node.set_bad_pages(card.address, "R" * 300)  # more than a page of text
    put_all(card.device / "hwmon/hwmon0", power1_cap=600 * 10**6)
    gpu = card.read()
    assert gpu.ecc_errors_total["umc", "uncorrected"] == 2
    assert gpu.ecc_errors_total["hdp", "corrected"] == 3
    assert gpu.bad_pages["retired"] == 300
    assert gpu.power_limit_watts == 600


def test_a_driver_reload_between_two_readings_finds_the_new_hwmon_folder(card):
    card.reload_driver()
    (card.device / "hwmon/hwmon0").rename(card.device / "hwmon/hwmon9")
    assert card.read().power_limit_watts == 750
