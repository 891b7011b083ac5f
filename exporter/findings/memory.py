"""Memory errors and their repair. Lifetime counts, and repairs that are done, are no finding."""

from exporter.findings.presence import RESET
from exporter.findings.rule import Case, Evidence, NotKnown, rule

REPLACE = "Drain the GPU and have it replaced. Keep the output of doctor --json for the vendor."


def uncorrected(case: Case, *, xgmi: bool) -> Evidence | None:
    gpu = case.reading()
    counts = {
        block: count
        for (block, severity), count in gpu.ecc_errors_total.items()
        if severity == "uncorrected" and (block == "xgmi_wafl") == xgmi and count
    }
    if counts:
        where = ", ".join(f"{count} in {block}" for block, count in counts.items())
        return Evidence(f"uncorrectable errors since the driver loaded: {where}", sum(counts.values()))
    if "ecc" in gpu.gaps or "counters" in gpu.gaps:
        raise NotKnown
    return None


def grown(case: Case, signal: str, what: str) -> Evidence | None:
    """`what` may name the `{part}` that has grown most."""
    case.reading()
    part, amount = case.trend.largest(signal)
    if not amount or amount < case.threshold:
        return None
    return Evidence(f"{amount:.0f} {what.format(part=part)} within {case.settings.window / 60:.3g} minutes")


@rule("reset", "clears", RESET)
def ecc_uncorrectable(case: Case) -> Evidence | None:
    """An uncorrectable ECC error since the driver loaded."""
    return uncorrected(case, xgmi=False)


@rule("watch", "quiet", "See whether it goes on, and whether rows or pages are being retired.", 1000)
def ecc_corrected_rising(case: Case) -> Evidence | None:
    """This many corrected errors in one block within `health.window`."""
    return grown(case, "ecc_corrected", "corrected errors in {part}")


@rule(
    "drain",
    "quiet",
    "Drain the GPU and run the vendor's memory test. The errors may stop whenever it is idle.",
    100_000,
)
def ecc_corrected_storm(case: Case) -> Evidence | None:
    """The same, at a rate that slows the GPU and its driver."""
    return grown(case, "ecc_corrected", "corrected errors in {part}")


@rule("reset", "clears", "Let the running job finish, and then reset the GPU to complete the repair.")
def repair_pending(case: Case) -> Evidence | None:
    """A row remap, a page retirement or another repair waits for a reset."""
    gpu = case.reading()
    waiting = [name for name, pending in gpu.repair_pending.items() if pending]
    waiting += [f"{pages} bad pages"] if (pages := gpu.bad_pages.get("pending")) else []
    if waiting:
        return Evidence(f"repairs are pending: {', '.join(waiting)}", len(waiting) + (pages or 0))
    return _none_if_seen(case)


@rule("replace", "clears", REPLACE)
def repair_failed(case: Case) -> Evidence | None:
    """A row could not be remapped, or a bad page could not be retired."""
    gpu = case.reading()
    if gpu.row_remap_failed:
        return Evidence("a row could not be remapped")
    if pages := gpu.bad_pages.get("failed"):
        return Evidence(f"{pages} bad pages could not be retired", pages)
    return _none_if_seen(case)


def _none_if_seen(case: Case) -> Evidence | None:
    gpu = case.reading()
    gaps = (gpu.gaps.get(part) for part in ("remapped_rows", "bad_pages", "repair_pending"))
    if (gpu.mig_enabled and not gpu.remapped_rows) or any(gap and gap.reason != "unsupported" for gap in gaps):
        raise NotKnown
    return None


@rule("watch", "clears", "Turn it on with nvidia-smi -e 1 and reset the GPU, or set this finding's action to none.")
def ecc_disabled(case: Case) -> Evidence | None:
    """The card has ECC, and it is off or will be after the next reset."""
    modes = case.reading("ecc_mode").ecc_enabled
    if all(modes.values()):
        return None
    return Evidence("ECC will be off after the next reset" if modes["current"] else "ECC is off")


RULES = (ecc_uncorrectable, ecc_corrected_rising, ecc_corrected_storm, repair_pending, repair_failed, ecc_disabled)
