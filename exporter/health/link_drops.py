"""Records when an RDMA port's link dropped, from the port's state and its `link_downed` counter."""

from msgspec.structs import replace

from exporter.base.records import Record
from exporter.data_path.readings import LINK_DOWNED, RdmaPort

KEEP_SECONDS = 24 * 3600
MAX_DROPS_KEPT = 255


class LastSeen(Record, frozen=True):
    """What the next reading of a port is compared with."""

    since_boot_seconds: float  # when the port's present run of good readings began
    up: bool
    count: int | None = None  # `link_downed`, as last read
    confirmed_count: int | None = None  # the value that two readings have confirmed


class LinkDrops(Record, frozen=True):
    """A port's drops of the last day. Those of earlier boots have negative times."""

    at_boot_seconds: tuple[float, ...] = ()
    last_seen: LastSeen | None = None  # None if the latest reading did not give the port's state

    def since(self, boot_seconds: float) -> list[float]:
        return [at for at in self.at_boot_seconds if at >= boot_seconds]

    def after_reading(self, port: RdmaPort | None, now_boot_seconds: float) -> "LinkDrops":
        """Returns the drops with those since the previous reading added.

        Drops that happened while the port could not be read are left out, because their times are unknown.
        """
        times = self.since(now_boot_seconds - KEEP_SECONDS)
        if port is None or port.up is None:
            return LinkDrops(tuple(times))
        count = port.errors_total.get(LINK_DOWNED, port.saturated_errors.get(LINK_DOWNED))
        before = self.last_seen or LastSeen(now_boot_seconds, port.up)
        if count is None or before.count is None or before.confirmed_count is None:
            confirmed, drops = count, 0
        else:
            # The median ignores a spike or a dip in one reading, and so follows the counter one reading late.
            confirmed = sorted((before.confirmed_count, before.count, count))[1]
            drops = confirmed - before.confirmed_count
        if not before.up:
            drops -= 1  # that one was recorded when the port was seen to go down
        elif not port.up:
            drops = max(drops, 1)
        times += [now_boot_seconds] * min(drops, MAX_DROPS_KEPT)
        last_seen = replace(before, up=port.up, count=count, confirmed_count=confirmed)
        return LinkDrops(tuple(times[-MAX_DROPS_KEPT:]), last_seen)

    def after_reboot(self, last_reading_boot_seconds: float) -> "LinkDrops":
        """Moves the times to the new boot's clock. The time for which the node was off is not counted."""
        return LinkDrops(tuple(at - last_reading_boot_seconds for at in self.at_boot_seconds))
