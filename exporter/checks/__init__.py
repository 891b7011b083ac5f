"""Pure functions from a Snapshot to results. One set of results feeds /health, the page at /, the log and /metrics."""
