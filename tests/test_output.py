"""Tables and progress bars."""

import io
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
