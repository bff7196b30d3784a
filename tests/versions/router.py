"""A stand-in for a cache-aware router."""


class Router:
    """Follows the events as llm-d and Dynamo do: a block counts if its parent is known."""

    def __init__(self, events):
        self.media = {"GPU": {}, "CPU": {}, "STORAGE": {}}
        for event in events:
            known = self.media.get(getattr(event, "medium", None))
            if type(event).__name__ == "BlockStored":
                parent, size = event.parent_block_hash, event.block_size
                assert parent is None or parent in known or event.medium == "GPU"
                assert len(event.token_ids) == size * len(event.block_hashes)
                for n, block in enumerate(event.block_hashes):
                    assert block not in known or event.medium == "GPU"
                    extras = getattr(event, "extra_keys", None)
                    tokens = event.token_ids[n * size : (n + 1) * size]
                    known[block], parent = (parent, tokens, extras and extras[n]), block
            elif known is None:
                self.media = {medium: {} for medium in self.media}
            else:
                for block in event.block_hashes:
                    known.pop(block)
