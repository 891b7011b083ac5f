"""Runs the sources in supervised workers, under deadlines, and gives a Snapshot."""
