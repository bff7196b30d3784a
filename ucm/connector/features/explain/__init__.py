"""Counts each request's tokens, and says why it missed. Nothing here decides a hit."""
