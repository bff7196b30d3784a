"""Decides which stored chunks an engine may trust.

An *audit* recomputes a hit and compares the result with the stored chunks. A *generation* is all
chunks whose keys start from one root, and an earlier one is served only after audits have passed.
"""
