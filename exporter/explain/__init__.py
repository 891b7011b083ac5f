"""The `explain` command, which judges kernel log text from any machine with the daemon's parser and rules."""
