"""The path by which deployments of ModelEngine-Group/unified-cache-management name a connector."""

from ucm.connector import UCMConnector

__all__ = ["UCMConnector"]
