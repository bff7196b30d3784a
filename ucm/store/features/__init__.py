"""The store's optional features. The core imports none of them."""
