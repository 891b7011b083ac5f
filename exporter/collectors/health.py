from exporter.checks.model import STATUS_CODES
from exporter.collectors.family import Subject, per_node


class HealthCollector(Subject):
    """The results of the [checks](checks.md). Their messages are at `/health` and `/`."""

    title = "Checks"
    families = (
        per_node(
            "check_status",
            "A check's result: 0 ok, 1 warn, 2 error, 3 unknown.",
            lambda report: {(result.name, result.target): STATUS_CODES[result.status] for result in report.results},
            by=("check", "target"),
        ),
    )
