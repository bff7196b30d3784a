"""The remote tier: chunks in another system, such as Valkey or S3."""
