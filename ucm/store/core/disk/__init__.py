"""The disk tier: a file for each chunk, in folders that other stores may share."""
