"""The scheduler side: follows each request, and decides what the workers load and save."""
