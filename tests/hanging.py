import os


def hang(file):
    """Opening `file` now blocks, as on a frozen mount. Its name is never missing meanwhile: a
    store would hear of that at once, and not open it at all."""
    os.mkfifo(pipe := file.with_name("pipe"))
    pipe.rename(file)
