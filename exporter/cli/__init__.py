"""One module for each command, and the only place where the layers are wired together."""
