"""The connector's optional features. The core imports none of them.

Each joins the scheduler as an `Observer`, and `startup.py` lists them. Only `multihost` joins
another way, as the `Topology` of the link to the stores.
"""
