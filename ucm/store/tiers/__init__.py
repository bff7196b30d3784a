"""The places where chunks lie, and what those share."""
