"""Whatever a release offered must still be offered. Additions pass."""

from tests.released.declared import metric_fact
from tests.released.facts import current_facts, released_facts

# Labels that a released metric has gained on purpose. Each needs an upgrade step in the changelog.
GAINED_LABELS = {"gpunode_gpu_info": {"slot", "vbios_version", "part_number", "nvlink_domain"}}


def test_nothing_released_is_lost(tmp_path):
    unseen = released_facts()
    assert unseen, "interface.txt records nothing"
    try:
        for fact in current_facts(tmp_path):
            unseen -= {fact, without_gained_labels(fact)}
    except Exception as error:
        # Gathering itself uses released flags, keys and fields, so the loss of one of those can stop it.
        raise AssertionError(listed(f"Gathering stopped with {error!r}. Lost, or not yet reached", unseen)) from error
    assert not unseen, listed("Released, and now gone, renamed or changed", unseen)


def without_gained_labels(fact):
    match fact.split():
        case ["metric", name, kind, labels] if name in GAINED_LABELS:
            return metric_fact(name, kind, set(labels.split(",")) - GAINED_LABELS[name])
    return fact


def listed(heading, facts):
    return "\n".join([f"{heading}:", *sorted(facts)])
