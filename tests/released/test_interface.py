"""Whatever a release offered must still be offered. Additions pass."""

from tests.released.declared import metric_fact
from tests.released.facts import current_facts, released_facts, without_superseded

# The labels that a metric has gained on purpose since the last release, such as {"gpunode_gpu_info": {"slot"}}.
# Each needs an upgrade step in the changelog. An entry has no effect once a release has recorded its labels.
GAINED_LABELS = {}


def test_nothing_released_is_lost(tmp_path):
    unseen = without_superseded(released_facts())
    assert unseen, "interface.txt records nothing"
    try:
        for fact in current_facts(tmp_path):
            unseen -= {fact, without_gained_labels(fact)}
    except Exception as error:
        # Gathering itself uses released flags, keys and fields, so the loss of one of those can stop it.
        raise AssertionError(listed(f"Gathering stopped with {error!r}. Lost, or not yet reached", unseen)) from error
    assert not unseen, listed("Released, and now gone, renamed or changed", unseen)


def test_a_recorded_metric_is_superseded_only_by_the_same_one_with_more_labels():
    kept = {"metric a gauge gpu,slot", "metric b gauge gpu", "metric b counter gpu,slot"}
    kept |= {"metric c gauge gpu", "metric c gauge port,slot", "command status"}
    assert without_superseded(kept | {"metric a gauge gpu", "metric a gauge"}) == kept


def without_gained_labels(fact):
    match fact.split():
        case ["metric", name, kind, labels] if name in GAINED_LABELS:
            return metric_fact(name, kind, set(labels.split(",")) - GAINED_LABELS[name])
    return fact


def listed(heading, facts):
    return "\n".join([f"{heading}:", *sorted(facts)])
