"""Tables and progress bars."""

import io
import re
import subprocess
import sys

import pytest

from ucm import output


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("variables", [{}, {"COLUMNS": "20", "FORCE_COLOR": "1", "TERM": "dumb"}])
def test_a_table_is_plain_text_that_is_never_wrapped(variables, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    long = "a b " * 200 + "c"
    assert output.table([["NAME", "N"], [long, "1,000"]], right=[1]) == [
        "NAME".ljust(len(long)) + "      N",
        long + "  1,000",
    ]


def test_a_cell_stays_the_text_that_it_was():
    cells = ["[red]a[/] :smile:", "\x1b[2J\n"]
    assert output.table([cells]) == [r"[red]a[/] :smile:  \x1b[2J\n"]


def test_wide_characters_line_up():
    assert output.table([["模型", "a"], ["x", "b"]]) == ["模型  a", "x     b"]


PARTS = [
    output.Styled("[/b]\x1b[2J", output.BAD),
    output.Table([["a " * 30 + "z", output.Styled("7", output.GOOD)]], ["NAME", "HITS"], right=[1]),
]


def test_a_pipe_gets_plain_text_with_a_line_for_each_row(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "20")
    output.write(PARTS)
    assert capsys.readouterr().out.splitlines() == [
        r"[/b]\x1b[2J",
        "NAME".ljust(61) + "  HITS",
        "a " * 30 + "z     7",
    ]


def test_a_terminal_gets_colours_and_a_table_that_fits_without_losing_a_cell(monkeypatch):
    terminal = Terminal()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "30")
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr(sys, "stdout", terminal)
    output.write(PARTS)
    assert "\x1b[1;31m[/b]\\x1b[2J\x1b[0m" in terminal.getvalue()
    lines = re.sub(r"\x1b\[[0-9;]*m", "", terminal.getvalue()).splitlines()
    assert max(map(len, lines)) <= 30
    assert "".join(lines).count("a") == 30 and "z" in "".join(lines)


def test_progress_is_silent_in_a_pipe(capsys):
    assert list(output.progress(range(3), "chunks")) == [0, 1, 2]
    assert capsys.readouterr() == ("", "")


def test_progress_shows_its_total_on_a_terminal_and_leaves_stdout_alone(monkeypatch, capsys):
    terminal = Terminal()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(output, "REFRESH_SECONDS", 0)
    for item in output.progress("abc", "[/b]\x1b[2J"):
        print(item)
    assert capsys.readouterr().out == "a\nb\nc\n"
    assert "2/3" in terminal.getvalue()
    assert r"[/b]\x1b[2J" in terminal.getvalue()


def test_a_server_and_the_command_start_without_rich():
    script = "import sys, ucm.cli, ucm.store.server.shared; assert 'rich' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
