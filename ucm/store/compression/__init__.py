"""Lossless compression of the chunks in lower tiers, which is version 2 of the chunk format."""
