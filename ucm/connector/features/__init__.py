"""The connector's optional features. The core imports none of them."""
