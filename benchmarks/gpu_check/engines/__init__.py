"""What `scripts/gpu-check --engine` checks and times: real engines, one after another."""
