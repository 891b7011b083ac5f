"""Turns a Report into metric families. Each family is declared once, here, and docs/metrics.md is generated from it."""
