"""Changes the sizes of a running store, for `ucm resize`."""
