"""`ucm simulate`: replays requests through models of the tiers, for the hit rate by capacity."""
