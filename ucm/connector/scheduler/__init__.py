"""The scheduler side: follows each request, and decides what the workers load and save.

Start with `scheduler.py`. Optional features join through `observer.py`.
"""
