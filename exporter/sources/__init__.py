"""All I/O and every vendor quirk. Whatever can hang or crash runs in a worker process."""
