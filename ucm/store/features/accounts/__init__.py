"""Tells `ucm status` how much each model and each tenant has hit, and what each holds."""
