"""Gathers the facts of today's interface. Run as a module, it records them in interface.txt under today's version.

It sees only what a user sees, so that no refactor has a reason to change it.
"""

import tempfile
from pathlib import Path

from exporter import __version__
from tests.released.declared import declared_facts
from tests.released.observed import observed_facts

RECORD = Path(__file__).with_name("interface.txt")


def facts_by_release():
    """Returns the facts that each version added, oldest first."""
    releases = {}
    for line in RECORD.read_text().splitlines():
        if line.startswith("["):
            facts = releases[line.strip("[]")] = set()
        elif not line.startswith("#"):
            facts.add(line)
    return releases


def released_facts():
    return set().union(*facts_by_release().values())


def without_superseded(facts):
    """Returns the facts without each metric that is also recorded with the same type and further labels."""
    metrics = {}
    for fact in facts:
        if fact.startswith("metric "):
            _, name, kind, *labels = fact.replace(",", " ").split()
            metrics.setdefault((name, kind), {})[fact] = set(labels)
    superseded = set()
    for labels_by_fact in metrics.values():
        for fact, labels in labels_by_fact.items():
            if any(labels < others for others in labels_by_fact.values()):
                superseded.add(fact)
    return facts - superseded


def current_facts(folder):
    yield from declared_facts()
    yield from observed_facts(folder)


def record():
    """Adds the facts that no release has recorded to the section of today's version. It removes none."""
    with tempfile.TemporaryDirectory() as folder:
        new_facts = set(current_facts(Path(folder))) - released_facts()
    releases = facts_by_release()
    releases.setdefault(__version__, set()).update(new_facts)
    lines = [line for line in RECORD.read_text().splitlines() if line.startswith("#")]
    for version, facts in releases.items():
        lines += [f"[{version}]", *sorted(facts)]
    RECORD.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    record()
