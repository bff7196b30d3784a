"""Stands in for a mount that has frozen."""

import os


def hang(file):
    """Replaces `file` by a named pipe, so that opening it blocks.

    The name is never missing meanwhile. A store would hear of a missing file at once, and would
    then not open it at all.
    """
    pipe = file.with_name("pipe")
    os.mkfifo(pipe)
    pipe.rename(file)
