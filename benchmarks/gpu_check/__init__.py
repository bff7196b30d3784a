"""What `scripts/gpu-check` checks and times on a card. See docs/gpu-check.md."""
