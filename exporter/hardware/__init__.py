"""What `hardware-report` does: it holds the exporter against a real machine."""
