"""The manual's commands and code blocks run, on a real engine, and print what the pages show."""

import pytest
import torch
from transformers import AutoTokenizer

from tests import systems
from tests.engine.models import save_model
from tests.manual import pages
from tests.manual.reader import Reader, lines_not_in
from ucm.bench.models import DEFAULT_MODEL

QUICK_START = "docs/quickstart.md"
# A reader follows these pages with the engine that the quick start leaves running.
AFTER_THE_QUICK_START = [
    "docs/recipes/agents.md",
    "docs/recipes/rag.md",
    "docs/requests.md",
    "docs/troubleshooting.md",
    "docs/metrics.md",
    "docs/commands.md",
    "docs/security.md",
    "docs/sizing.md",
    "docs/recipes/billing.md",
    "docs/recipes/copying.md",
    "docs/recipes/erasing.md",
    "docs/client.md",
    "docs/recipes/offline.md",
    "docs/deployment.md",
    "docs/upgrades.md",
]
# The commands of these pages do not run here. test_references.py still checks their flags.
NOT_RUN = {
    "README.md": "Its first screen is part of the quick start, and test_examples.py has the demo.",
    "CONTRIBUTING.md": "Its commands run the tests themselves.",
    "docs/disaggregated-prefill.md": "tests/fleet/ and tests/interop/ run these set-ups.",
    "docs/gpu-check.md": "It needs a GPU. tests/fake_gpu/ rehearses it.",
    "docs/kubernetes.md": "It needs a cluster. tests/interop/ has one.",
    "docs/peers.md": "It needs several hosts and a directory. tests/peers/ has those.",
    "docs/shared-storage.md": "It needs a remote tier. tests/fleet/ has those.",
}


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    """A reader who has just finished the quick start."""
    for program in ("curl", "jq"):
        systems.debian(program, program)
    model = tmp_path_factory.mktemp("model")
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    tokenizer.save_pretrained(model)
    sizes = {"vocab_size": len(tokenizer), "num_hidden_layers": 2, "max_position_embeddings": 8192}
    save_model(model, dtype=torch.float32, **sizes)

    reader = Reader(tmp_path_factory.mktemp("reader"), model)
    try:
        reader.follow(QUICK_START)
        yield reader
    finally:
        reader.close()


@pytest.mark.engine
@pytest.mark.parametrize("page", AFTER_THE_QUICK_START)
def test_a_page_works_as_it_says(reader, page):
    reader.follow(page)


def runnable_blocks(page):
    blocks = [block for block in pages.blocks(page) if not block.comment.startswith("not run: ")]
    return [block for block in blocks if block.language in ("sh", "console", "python")]


def test_no_page_with_commands_is_left_out():
    with_commands = {page for page in pages.PAGES if runnable_blocks(page)}
    assert with_commands == {QUICK_START, *AFTER_THE_QUICK_START, *NOT_RUN}


def test_the_readme_shows_commands_and_output_of_the_quick_start():
    def commands(page):
        return [command for block in runnable_blocks(page) for command in pages.commands(block)]

    shown = [each for each in commands("README.md") if not each.text.startswith("scripts/")]
    assert len(shown) >= 4
    assert [each for each in shown if each not in commands(QUICK_START)] == []


def test_output_may_have_other_amounts_but_a_hit_may_not_become_a_miss():
    shown = ["It took 0.21 s. 2,304 of 2,400 tokens hit, in /mnt/kv."]
    assert not lines_not_in(shown, "It took 12.50 s. 128 of 130 tokens hit, in /tmp/a/kv.")
    assert lines_not_in(shown, "It took 0.21 s. 0 of 2,400 tokens hit, in /mnt/kv.") == shown
    assert lines_not_in(shown, "It took 0.21 s. 2,304 of 2,400 tokens missed, in /mnt/kv.") == shown
