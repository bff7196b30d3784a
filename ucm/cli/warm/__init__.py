"""`ucm warm`: prefills documents and chat requests ahead of traffic."""

from ucm.cli.warm.command import add_to

__all__ = ["add_to"]
