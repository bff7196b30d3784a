"""The core of the store: it finds, leases, saves and evicts chunks across its tiers."""
