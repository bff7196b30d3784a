"""A real store under mixed traffic and faults, for as long as you like."""
