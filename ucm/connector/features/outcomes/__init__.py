"""Tells what became of each request: in the `request_log`, and in its OpenTelemetry trace.

Start with `reporter.py`.
"""
