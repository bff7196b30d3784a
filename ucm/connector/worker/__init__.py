"""The worker side: runs the transfers between one rank's KV cache and the pool."""
