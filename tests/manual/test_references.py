"""Whatever the manual refers to exists: pages, headings, files, flags, settings and metrics."""

import argparse
import importlib.util
import re
import shlex
import subprocess
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest
import yaml

from tests.manual import pages
from tests.manual.pages import PAGES, ROOT
from ucm import cli
from ucm.metrics import METRICS
from ucm.settings import PARSERS, read_settings

each_page = pytest.mark.parametrize("page", PAGES)

NO_SOURCE = (".md", ".svg", ".ucm")
# These pages name the flags and settings of other caches.
ABOUT_OTHER_CACHES = {"docs/moving.md", "docs/performance.md"}
# These are no commands, but text that goes into a hash.
HASHED_TAGS = {"ucm chunk ", "ucm key id", "ucm keys", "ucm label ", "ucm part", "ucm salt "}
# These names belong to llm-d and to Dynamo.
OTHERS_NAMES = {
    "--kv-connector",
    "disk_cache_hit_weight",
    "host_cache_hit_weight",
    # These came after vLLM 0.32, whose source the tests have.
    "--max-num-inflight-kv-loads",
    "--monokernel",
}


@cache
def tracked_files():
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    return subprocess.check_output(listing, cwd=ROOT, text=True).splitlines()


@cache
def known_names():
    """Every flag and every name with an underscore in UCM's source and in vLLM's."""
    vllm = Path(importlib.util.find_spec("vllm").origin).parent
    files = [ROOT / name for name in tracked_files() if not name.endswith(NO_SOURCE)]
    files = [file for file in files if not file.is_relative_to(ROOT / "tests/manual")]
    files += [
        vllm / "envs.py",
        vllm / "engine/arg_utils.py",
        vllm / "v1/engine/output_processor.py",
    ]
    for folder in ("config", "entrypoints"):
        files += (vllm / folder).rglob("*.py")
    text = "\n".join(file.read_text(errors="ignore") for file in files if file.is_file())
    words = set(re.findall(r"[\w-]+", text)) | set(re.findall(r"\w+", text))
    # vLLM and UCM both make flags from the names of their settings.
    flags = {"--" + word.replace("_", "-") for word in words if "_" in word}
    variables = {f"UCM_{setting.upper()}" for setting in PARSERS}
    counters = {f"ucm_{name}{ending}" for name in METRICS for ending in ("", "_total")}
    return words | flags | variables | counters | OTHERS_NAMES


@cache
def ucm_parser():
    """The parser that `ucm` builds."""
    with patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse_args:
        cli.main([])
    return parse_args.call_args.args[0]


def subcommands(parser):
    actions = [each for each in parser._actions if isinstance(each, argparse._SubParsersAction)]
    return actions[0].choices if actions else {}


def ucm_calls(page):
    """The arguments of each `ucm` command on the page, in its text or in its blocks."""
    lines = [span for span in pages.code_spans(page) if span not in HASHED_TAGS]
    for block in pages.blocks(page):
        if block.language in ("sh", "console"):
            lines += [command.text.replace("\\\n", " ") for command in pages.commands(block)]
    calls = [re.findall(r"(?:^|\| |-- )ucm ([^|&#>\n]*)", line) for line in lines]
    return [shlex.split(call) for found in calls for call in found]


@each_page
def test_links_lead_to_files_and_headings(page):
    broken = []
    for link in pages.links(page):
        if link.startswith("https://"):
            continue
        path, _, anchor = link.partition("#")
        target = ((ROOT / page).parent / path).resolve() if path else ROOT / page
        if not target.exists() or (anchor and anchor not in pages.anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_index_lists_every_page():
    listed = {f"docs/{link}" for link in pages.links("docs/README.md")}
    assert {page for page in PAGES if page.startswith("docs/")} - listed == {"docs/README.md"}


def test_the_pages_that_code_refers_to_exist():
    sources = [ROOT / name for name in tracked_files() if not name.endswith(NO_SOURCE)]
    sources = [file for file in sources if not file.is_relative_to(ROOT / "tests")]
    text = "\n".join(file.read_text() for file in sources if file.exists())
    named = set(re.findall(r"\bdocs/[\w/-]+\.md", text))
    assert named and named <= set(PAGES)


@each_page
def test_paths_of_the_repository_exist(page):
    texts = pages.code_spans(page) + [block.text for block in pages.blocks(page)]
    path = r"(?:^|\s)((?:benchmarks|csrc|examples|scripts|tests|ucm)/[\w./*-]*)"
    named = {name.rstrip("/") for text in texts for name in re.findall(path, text)}
    assert [name for name in named if not any(ROOT.glob(name))] == []


@each_page
def test_ucm_commands_have_the_flags_that_they_are_given(page):
    for words in ucm_calls(page):
        parser = ucm_parser()
        rest = list(words)
        while rest and subcommands(parser) and not rest[0].startswith("-"):
            assert rest[0] in subcommands(parser), words
            parser = subcommands(parser)[rest.pop(0)]
        flags = {word.partition("=")[0] for word in rest if word.startswith("--")}
        assert flags <= set(parser._option_string_actions), words


def test_the_list_of_commands_is_complete():
    listed = {words[0] for words in ucm_calls("docs/commands.md")}
    assert listed >= subcommands(ucm_parser()).keys()


@pytest.mark.parametrize("page", sorted(set(PAGES) - ABOUT_OTHER_CACHES))
def test_flags_settings_metrics_and_counters_exist(page):
    name = r"--[a-z][a-z\d-]+|[A-Za-z][A-Za-z\d]*(?:_[A-Za-z\d]+)+"
    named = {span for span in pages.code_spans(page) if re.fullmatch(name, span)}
    assert named - known_names() == set()


@each_page
def test_ucm_accepts_the_settings_files(page, tmp_path):
    for block in pages.blocks(page):
        if block.language == "yaml" and not block.comment.startswith("not run: "):
            file = tmp_path / "ucm.yaml"
            file.write_text(block.text)
            assert read_settings({"config_file": file}, {}) != read_settings({}, {})


def test_the_manual_says_what_to_do_about_each_alert():
    (group,) = yaml.safe_load((ROOT / "examples/monitoring/alerts.yml").read_text())["groups"]
    assert {rule["alert"] for rule in group["rules"]} <= set(pages.code_spans("docs/metrics.md"))
