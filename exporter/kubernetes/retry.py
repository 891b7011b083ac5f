"""Decides when to repeat a failed request to the API server."""

import math
import random

from exporter.kubernetes.api import ApiError
from exporter.kubernetes.readings import Problem

FIRST_WAIT_SECONDS = 1
# With one request's timeout, this stays under the 30 s in which the daemon catches up after an outage.
LONGEST_WAIT_SECONDS = 20
JITTER = 0.3


class Retry:
    """Holds the latest failure, and doubles the wait after each. Jitter keeps the nodes from retrying together."""

    def __init__(self) -> None:
        self.problem: Problem | None = None
        self.due_at = -math.inf  # on the boot clock
        self._wait_seconds = FIRST_WAIT_SECONDS

    def record_failure(self, error: Exception, now_boot_seconds: float) -> None:
        if isinstance(error, ApiError):
            self.problem = error.problem
        else:
            self.problem = Problem(f"the exporter failed: {ascii(error)[:200]}", "Please report this as a bug.")
        self.due_at = now_boot_seconds + self._wait_seconds * random.uniform(1 - JITTER, 1)
        self._wait_seconds = min(self._wait_seconds * 2, LONGEST_WAIT_SECONDS)

    def reset(self) -> None:
        self.problem, self.due_at, self._wait_seconds = None, -math.inf, FIRST_WAIT_SECONDS
