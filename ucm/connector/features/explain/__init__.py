"""Says why a request missed: in the metrics, in `ucm status`, and in a reply that asks for it.

Nothing here decides a hit. Start with `explainer.py`.
"""
