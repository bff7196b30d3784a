"""Made-up encryption keys, and files that hold them."""

OLD = bytes(range(100, 132))  # The golden chunk is encrypted with this key.
NEW = bytes(range(200, 232))


def write_keys(path, *keys):
    """Write a file for the setting `key_file`, and return its path."""
    path.write_text("".join(f"{key.hex()}\n" for key in keys))
    path.chmod(0o600)
    return path
