"""A seeded simulator that compares the verdict with the faults that it injected. See docs/development/testing.md."""
