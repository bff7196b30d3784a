"""An engine whose ranks span hosts, and the reading of what such an engine has stored."""
