"""Every command's help has an example, and every flag's its meaning, unit and default."""

import argparse
import re
import shlex

import pytest

from ucm.cli import make_parser

# A value of each of these kinds needs a unit, which the flag's help must show.
UNITS = {"SIZE": r"\d ?[KMGT]i?B", "TIME": r"\d ?(ms|s|min|h|d)\b", "SHARE": r"\d%"}


def commands(parser):
    yield parser
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for subcommand in action.choices.values():
                yield from commands(subcommand)


each_command = pytest.mark.parametrize("command", [*commands(make_parser())], ids=lambda c: c.prog)


@each_command
def test_a_command_has_examples_that_parse(command):
    text = command.format_help()
    examples = re.findall(r"(?m)^  # .+\n  (.+)$", text.partition("\nexamples:\n")[2])
    assert command.description and examples
    for example in examples:
        assert example.startswith(command.prog) or f" {command.prog} " in example
        for words in map(shlex.split, example.split("|")):
            if "ucm" in words:
                assert make_parser().parse_args(words[words.index("ucm") + 1 :]).run


@each_command
def test_a_flag_tells_its_meaning_its_unit_and_its_default(command):
    faults = []
    for action in command._actions:
        if isinstance(action, argparse._SubParsersAction):
            continue
        name = "/".join(action.option_strings) or action.dest
        text = action.help or ""
        if len(text.partition("(default")[0].split()) < 3:
            faults.append(f"{name} has no meaning")
        if not action.option_strings or action.nargs == 0:
            continue
        if not (action.metavar or action.choices):
            faults.append(f"{name} does not name the kind of its value")
        unit = UNITS.get(str(action.metavar).partition(",")[0])
        if unit and not re.search(unit, text):
            faults.append(f"{name} shows no value with a unit")
        if not action.required and not re.search(r"\(default: .+\)$", text):
            faults.append(f"{name} has no default")
    assert not faults
