"""`ucm status`, `pause` and `resume`: the stores that are running."""

import argparse
import re
import sys
import time
from typing import NamedTuple

import msgspec

from ucm import output
from ucm.cli import advice, status_text, wear
from ucm.cli.common import PROBLEM, Commands, add_command, show
from ucm.cli.help import add_examples
from ucm.cli.stores import NO_STORE, add_store_flag, find_stores
from ucm.metrics import saved_prefill_seconds, summarize
from ucm.monitor import labelled
from ucm.store import StoreError, messages
from ucm.store.accounts import OTHERS, UNSALTED, Account, Accounts
from ucm.store.catalog import salt_label
from ucm.store.protocol import PAUSABLE, StoreStatus
from ucm.store.running import StoreEnded

WATCH_SECONDS = 2.0
CLEAR_SCREEN = "\x1b[H\x1b[2J"


class StoreAnswers(NamedTuple):
    """What one store has told of itself."""

    status: StoreStatus
    accounts: Accounts


def add_to(commands: Commands) -> None:
    _add_status(commands)
    _add_pause(commands)


def _add_status(commands: Commands) -> None:
    about = (
        "show what each running store has saved, its hit rate, tiers, models and tenants; "
        "exits with 1 if one is unwell"
    )
    parser = add_command(commands, "status", about, _status)
    about = f"repeat every {WATCH_SECONDS:g} s, until Ctrl-C"
    parser.add_argument("--watch", action="store_true", help=about)
    one_tenant = parser.add_mutually_exclusive_group()
    about = "list only the tenant with this cache_salt (default: the largest tenants)"
    one_tenant.add_argument(
        "--salt", "--cache-salt", dest="tenant", type=_tenant_with_salt, metavar="SALT", help=about
    )
    about = "the same, by the tenant's hash in the request_log (default: the largest tenants)"
    one_tenant.add_argument("--tenant", type=_tenant_named, metavar="HASH", help=about)
    add_store_flag(parser)
    examples = {
        "See whether UCM helps, and what would help more.": "ucm status",
        "Get one tenant's hits and bytes, to bill them.": "ucm status --salt team-a --json",
    }
    add_examples(parser, examples)


def _add_pause(commands: Commands) -> None:
    about = "stop loads or saves, until `ucm resume` or the store's restart"
    pause = add_command(commands, "pause", about, _pause)
    add_examples(pause, {"Go on serving hits, but store nothing new.": "ucm pause saves"})
    resume = add_command(commands, "resume", "undo `ucm pause`", _pause)
    add_examples(resume, {"Load and save again.": "ucm resume"})
    for name, parser in (("pause", pause), ("resume", resume)):
        about = f"what to {name} (default: both)"
        parser.add_argument("what", nargs="?", choices=PAUSABLE, help=about)
        parser.set_defaults(paused=parser is pause)
        add_store_flag(parser)


def _tenant_with_salt(salt: str) -> str:
    if not salt:  # Most likely the user has passed a shell variable that is not set.
        raise argparse.ArgumentTypeError("it is empty")
    return salt_label(salt)


def _tenant_named(text: str) -> str:
    name = text.strip().lower()
    if name not in (UNSALTED, OTHERS) and not re.fullmatch("[0-9a-f]{32}", name):
        # The text is not repeated, since it may well be a salt.
        raise argparse.ArgumentTypeError("a hash has 32 hex digits; for a cache_salt, use --salt")
    return name


def _status(arguments: argparse.Namespace) -> int:
    while True:
        found = _ask_stores(arguments.store, arguments.tenant)
        data = [_as_json(name, answers) for name, answers in found.items()]
        parts = [] if arguments.json else _as_text(found, arguments.tenant)
        if arguments.watch and sys.stdout.isatty() and not arguments.json:
            print(CLEAR_SCREEN, end="")
        show(arguments, data, parts)
        if not arguments.watch:
            return 0 if found and all(map(_is_healthy, found.values())) else PROBLEM
        time.sleep(WATCH_SECONDS)


def _ask_stores(name: str | None, tenant: str | None) -> dict[str, StoreAnswers | StoreError]:
    """A store that does not answer has its error, and one that has just ended is left out."""
    found: dict[str, StoreAnswers | StoreError] = {}
    for store in find_stores(name):
        try:
            accounts = store.ask(messages.ListAccounts(tenant))
            found[store.name] = StoreAnswers(store.ask(messages.Status()), accounts)
        except StoreEnded:
            continue
        except StoreError as error:
            found[store.name] = error
    return found


def _is_healthy(answers: StoreAnswers | StoreError) -> bool:
    if isinstance(answers, StoreError):
        return False
    return all(tier.writable for tier in answers.status.tiers.values())


def _as_text(found: dict[str, StoreAnswers | StoreError], tenant: str | None) -> list[output.Part]:
    parts: list[output.Part] = []
    for name, answers in found.items():
        if parts:
            parts.append("")
        if isinstance(answers, StoreError):
            parts.append(output.Styled(f"{name}: {answers}", output.BAD))
        else:
            parts += status_text.describe(name, *answers, picks_tenant=bool(tenant))
    return parts or [NO_STORE]


def _as_json(name: str, answers: StoreAnswers | StoreError) -> dict[str, object]:
    if isinstance(answers, StoreError):
        return {"store": name, "error": str(answers), "healthy": False}
    status, accounts = answers
    totals = status.totals
    asked = totals.get(("asked_tokens",), 0)
    hits = labelled(totals, "hit_tokens")
    return {
        "store": name,
        "metrics_label": status.metrics_label,
        "pid": status.pid,
        "uptime_seconds": status.uptime_seconds,
        "engines": status.engines,
        "awaited": [text for texts in status.awaited for text in texts],
        "tiers": msgspec.to_builtins(status.tiers),
        "hosts": msgspec.to_builtins(status.hosts),
        "disk_path": status.folders,
        "pinned_bytes": status.pinned_bytes,
        "paused": status.paused,
        "healthy": _is_healthy(answers),
        "saved_prefill_seconds": saved_prefill_seconds(totals),
        "device_tokens": totals.get(("device_tokens",), 0),
        "hit_rate": sum(hits.values()) / asked if asked else None,
        "asked_tokens": asked,
        "hit_tokens": hits,
        "missed_tokens": labelled(totals, "missed_tokens"),
        "absent_tokens": labelled(totals, "absent_tokens"),
        "resumed_tokens": labelled(totals, "resumed_tokens"),
        "unsaved_requests": labelled(totals, "unsaved_requests"),
        "audited_chunks": labelled(totals, "audited_chunks"),
        "divergences": [each._asdict() for each in status.divergences],
        "estimated_hit_rates": status.estimated_hit_rates,
        "tenant_share": status.tenant_share,
        "tenants": status.tenants,
        "by_model": {name: _account_as_json(each) for name, each in accounts.models.items()},
        "by_tenant": {name: _account_as_json(each) for name, each in accounts.tenants.items()},
        "uncounted_bytes": accounts.uncounted_bytes,
        "disk_writes": {name: each._asdict() for name, each in wear.wear_by(status).items()},
        "faults": labelled(totals, "faults"),
        "summary": summarize(totals),
        "advice": advice.advise(status),
    }


def _account_as_json(account: Account) -> dict[str, object]:
    return msgspec.structs.asdict(account.traffic) | {"stored_bytes": account.stored_bytes}


def _pause(arguments: argparse.Namespace) -> int:
    """Carry out `ucm pause` or `ucm resume`, which differ only in `arguments.paused`."""
    activities = [arguments.what] if arguments.what else PAUSABLE
    results: list[dict[str, object]] = []
    lines: list[output.Part] = []
    for store in find_stores(arguments.store):
        try:
            for what in activities:
                store.ask(messages.Pause(what, arguments.paused))
            paused = store.ask(messages.Status()).paused
            results.append({"store": store.name, "paused": paused})
            lines.append(_describe_pause(store.name, paused))
        except StoreEnded:
            continue
        except StoreError as error:
            results.append({"store": store.name, "error": str(error)})
            lines.append(output.Styled(f"{store.name}: {error}", output.BAD))
    if not results:
        raise StoreError(NO_STORE)
    show(arguments, results, lines)
    return PROBLEM if any("error" in result for result in results) else 0


def _describe_pause(name: str, paused: list[str]) -> output.Styled:
    if paused:
        return output.Styled(f"{name}: {' and '.join(paused)} are paused", output.WARNING)
    return output.Styled(f"{name}: nothing is paused", output.GOOD)
