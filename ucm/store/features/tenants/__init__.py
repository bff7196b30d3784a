"""Keeps each tenant within `tenant_share` of a tier."""
