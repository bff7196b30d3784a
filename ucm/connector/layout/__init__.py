"""Maps a model's cache groups, its ranks and a request's tokens to chunks."""
