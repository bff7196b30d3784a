"""Keeps the disk's writes within `disk_writes_per_day`."""
