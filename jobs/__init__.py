"""Entry points for `python -m jobs.NAME`, here or under `ray job submit --working-dir .`."""
