"""Exports the connector under the path that ModelEngine-Group/unified-cache-management uses."""

from ucm.connector import UCMConnector

__all__ = ["UCMConnector"]
