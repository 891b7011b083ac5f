"""The command line. Each command has a module with a `run` function, which returns the exit code."""
