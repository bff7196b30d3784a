"""What a store remembers of earlier prompts, so that its engines can say why a request missed."""
