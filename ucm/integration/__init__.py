"""Module paths that other projects have taught their users."""
