"""A seeded simulator that holds the verdict to a truth of its own. docs/development/testing.md describes it."""
