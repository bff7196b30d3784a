"""Ask a running vLLM about a text file, and show how much of the prompt came from a cache.

Start vLLM with --enable-prompt-tokens-details, or its replies do not count the cached tokens.
"""

import argparse
import sys
import time
from pathlib import Path

import openai

from ucm.terminal import printable


def ask(client: openai.OpenAI, prompt: str, salt: str | None) -> None:
    """Print the answer to `prompt`, the time to its first token, and the tokens that hit."""
    model = client.models.list().data[0].id
    chat = client.chat.completions  # The client imports much at its first use, which takes time.
    began = time.perf_counter()
    events = chat.create(
        model=model,
        messages=[{"role": "user", "content": prompt}],
        max_tokens=24,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"cache_salt": salt},
    )
    first_event = next(events)
    seconds = time.perf_counter() - began
    *parts, last_event = first_event, *events

    answer = "".join(part.choices[0].delta.content or "" for part in parts)
    print("Answer:", printable(" ".join(answer.split())))
    usage = last_event.usage
    if usage and usage.prompt_tokens_details:
        cached = usage.prompt_tokens_details.cached_tokens
        hit = f"{cached:,} of {usage.prompt_tokens:,} prompt tokens came from a cache."
    else:
        hit = "Start vLLM with --enable-prompt-tokens-details to see the cached tokens."
    print(f"The first token took {seconds:.2f} s. {hit}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="a text file in UTF-8, which begins the prompt")
    parser.add_argument("question", help="the question, which ends the prompt")
    parser.add_argument("--salt", help="the request's cache_salt, which names its tenant")
    parser.add_argument("--url", default="http://localhost:8000", help="the engine's address")
    arguments = parser.parse_args()

    client = openai.OpenAI(base_url=f"{arguments.url.rstrip('/')}/v1", api_key="none")
    try:
        document = arguments.file.read_text(encoding="utf-8-sig")
        ask(client, f"{document}\n\n{arguments.question}", arguments.salt)
    except UnicodeDecodeError:
        sys.exit(printable(f"{arguments.file} is not text in UTF-8."))
    except openai.APIConnectionError:
        sys.exit(printable(f"No engine answers at {arguments.url}. Has vLLM finished starting?"))
    except (OSError, openai.APIError) as error:
        sys.exit(printable(str(error)))


if __name__ == "__main__":
    main()
