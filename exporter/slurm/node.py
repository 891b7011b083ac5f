"""Parses a node's state and reason from `scontrol`. The hook's reasons have this form, and no verdict contains a "|":

gpunode: [STATE OF THE RETURN_CHECK | ]VERDICT[ | was: SOMEBODY ELSE'S WORDS]
"""

import re
from typing import NamedTuple

PREFIX = "gpunode: "
WAS = " | was: "
# Slurm ends a reason's first line with [user@time], and indents any further lines.
REASON = re.compile(r"^ *Reason=(.*?)(?: \[[^][\n]*@[^][\n]*\])?$((?:\n {10}.*)*)", re.MULTILINE)
REBOOT_WORDS = re.compile(r"( : (reboot issued|reboot timed out|Not responding))+$")
# From 23.02, Slurm writes one of these over any reason when it refuses a node's registration.
# They are those of validate_node_specs in Slurm's node_mgr.c, up to 26.05.
REFUSAL = re.compile(
    r"gres/\S+ (count|type|GRES) |Invalid GRES |Could not unpack gres data|RestrictedCoresPerGPU"
    r"|Low (RealMemory|TmpDisk|CPUs|socket\*core)|CoreSpec differ|Reported active features "
    r"|Failed to (parse dynamic_conf|set topology) "
)
# A reason cannot be set to nothing. `sinfo` prints this word for no reason, and NHC treats it as none.
NO_REASON = "none"


class Node(NamedTuple):
    """A node's state and reason."""

    state: str
    whole_reason: str = ""

    @classmethod
    def parse(cls, shown: str) -> "Node | None":
        """Returns the node that `scontrol show node` printed, or None if it printed no state."""
        if not (state := re.search(r"^ *State=(\S+)", shown, re.MULTILINE)):
            return None
        reason = REASON.search(shown)
        text = reason[1] + reason[2].replace("\n" + " " * 10, "\n") if reason else ""
        return cls(state[1], "".join(character if character.isprintable() else " " for character in text))

    @property
    def reason(self) -> str:
        """Returns the reason without the words that Slurm adds during a reboot."""
        return REBOOT_WORDS.sub("", self.whole_reason)

    @property
    def our_words(self) -> str:
        """Returns the hook's part of the reason, without the prefix, or an empty string if the reason is not ours."""
        return self.reason.removeprefix(PREFIX).partition(WAS)[0] if self.reason.startswith(PREFIX) else ""

    @property
    def their_words(self) -> str:
        """Returns the part of the reason that somebody other than the hook wrote."""
        return self.reason.partition(WAS)[2] if self.reason.startswith(PREFIX) else self.reason

    @property
    def is_drained(self) -> bool:
        return "DRAIN" in self.state

    @property
    def is_down(self) -> bool:
        return self.state.startswith("DOWN")

    @property
    def has_reboot_timed_out(self) -> bool:
        return self.is_down and re.search("(^| : )reboot timed out", self.whole_reason) is not None

    @property
    def has_our_drain(self) -> bool:
        """Returns True for a drain with our reason. Slurm 22.05 drops the drain when a reboot times out."""
        return bool(self.our_words) and (self.is_drained or self.has_reboot_timed_out)

    @property
    def is_in_service(self) -> bool:
        return not (self.is_drained or self.is_down or "FAIL" in self.state)

    @property
    def has_our_leftover_reason(self) -> bool:
        """Returns True for our reason on a resumed node.

        With no accounting database, Slurm 23.11 to 25.11 leave a reason there until the next job starts.
        """
        return bool(self.our_words) and self.is_in_service and not self.awaits_reboot_or_power

    @property
    def has_our_nhc_drain(self) -> bool:
        return not self.is_in_service and self.reason.startswith("NHC: ") and PREFIX in self.reason

    @property
    def has_refusal_as_reason(self) -> bool:
        """Returns True if Slurm wrote the drain's reason when it rejected the node's registration."""
        return self.is_drained and REFUSAL.match(self.reason) is not None

    @property
    def is_refused(self) -> bool:
        """Returns True if slurmctld has rejected the node's registration, as it does when a GPU is missing."""
        return "INVALID_REG" in self.state

    @property
    def is_held_by_another(self) -> bool:
        """Returns True if somebody other than the hook has drained the node, failed it or set it down.

        A node that is down only for a reboot, or as "Not responding", does not count: Slurm can resume it by itself.
        """
        if not self.reason or self.our_words:
            return False
        if self.is_drained or "FAIL" in self.state:
            return True
        returns_by_itself = self.is_rebooting or self.has_reboot_timed_out or self.reason.startswith("Not responding")
        return self.is_down and not returns_by_itself

    # Before 21.08, Slurm prints symbols for some of these flags, and shows REBOOT, MAINT or RESERVED in place of IDLE.

    @property
    def is_rebooting(self) -> bool:
        return re.search(r"REBOOT(?!_REQUESTED)|\^", self.state) is not None

    @property
    def awaits_reboot_or_power(self) -> bool:
        return re.search(r"REBOOT|POWER|[@^~#%!]", self.state) is not None

    @property
    def has_no_job(self) -> bool:
        return self.state.startswith(("IDLE", "DOWN", "MAINT", "RESERVED")) and "COMPLETING" not in self.state

    def reason_with(self, our_words: str) -> str:
        """Returns the complete reason for a drain by the hook. Anybody else's words are kept, after "was:"."""
        theirs = "" if self.has_refusal_as_reason or self.reason == NO_REASON else self.their_words
        # The next reboot replaces the complete reason if that still has Slurm's words from this one.
        theirs = re.sub("reboot (issued|timed out)", r"reboot: \1", theirs)
        return f"{PREFIX}{our_words}{WAS if theirs else ''}{theirs}"
