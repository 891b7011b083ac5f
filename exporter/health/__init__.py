"""Turns readings and kernel messages into findings, and findings into the node's verdict.

A finding is a fault that a rule has detected and that has not ended. The verdict is the most severe action that the
findings need. The rules and the tracker do no I/O, and the time is always passed in. docs/concepts/verdict.md explains
the behaviour, and docs/development/architecture.md lists the files in order.
"""
