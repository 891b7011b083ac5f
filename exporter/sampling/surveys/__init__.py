"""The slow sources. Each runs on its own interval, and no scrape waits for one."""
