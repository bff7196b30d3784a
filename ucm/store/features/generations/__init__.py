"""Records what each root of keys stands for, so that operators can tell two roots' chunks apart.

Every key is derived from a *root*, which is a digest of the model and of all that affects its KV.
"""
