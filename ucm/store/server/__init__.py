"""The store's process: answers its clients' calls."""
