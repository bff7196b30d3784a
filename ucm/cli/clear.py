"""`ucm clear`: deletes chunks from every tier, in a live cache or a stopped one."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import suppress

from ucm.cli.choice import add_choice_flags, choice_from, describe_no_match
from ucm.cli.common import PROBLEM, Commands, add_command, add_settings, format_chunks, show
from ucm.cli.help import add_examples
from ucm.cli.peers import PeerErasure
from ucm.cli.target import Target, add_target_flags
from ucm.output import GOOD, WARNING, Part, Styled, progress
from ucm.settings import SettingError
from ucm.store import StoreError, catalog, messages
from ucm.store.catalog import ChunkFilter
from ucm.store.features.history import history
from ucm.terminal import printable


def add_to(commands: Commands) -> None:
    about = "delete chunks from the disk and from running stores: all, or those that fit every flag"
    parser = add_command(commands, "clear", about, _run)
    examples = {
        "Count what one tenant has stored.": "ucm clear --salt team-a --dry-run",
        "Erase a document whose requests had a label.": "ucm clear --label contract-17 --yes",
    }
    add_examples(parser, examples)
    add_target_flags(parser)
    add_settings(parser, "remote_url", remote_url="no remote tier is cleared")
    about = "delete from all peers too, as --salt and --label do anyway"
    parser.add_argument("--peers", action="store_true", help=about)
    parser.add_argument("--dry-run", action="store_true", help="count the chunks, and delete none")
    parser.add_argument("--yes", "-y", action="store_true", help="delete without asking first")
    add_choice_flags(parser)


def _run(arguments: argparse.Namespace) -> int:
    choice = choice_from(arguments)
    target = Target(arguments)
    peers = PeerErasure(target, choice, is_asked_for=arguments.peers)
    if not arguments.dry_run and not arguments.yes:
        deletion = _delete_if_confirmed(target, choice, peers)
    else:
        deletion = _Deletion(target, choice, peers, pretend=arguments.dry_run)
        deletion.run()
    result = {
        **deletion.amounts,
        "matched": deletion.has_matched,
        "confirmed_by_stores": peers.confirmed,
        "dry_run": arguments.dry_run,
        "warnings": deletion.warnings,
    }
    show(arguments, result, [*_describe(arguments, deletion, target), *peers.describe()])
    return PROBLEM if deletion.warnings else 0


def _describe(
    arguments: argparse.Namespace, deletion: "_Deletion", target: Target
) -> Iterator[Part]:
    if not deletion.has_matched:
        outcome = "None was deleted here." if deletion.peers.confirmed else "None was deleted."
        yield Styled(f"{describe_no_match(arguments, target)} {outcome}", WARNING)
    elif arguments.dry_run:
        yield f"Would delete {deletion.describe()}."
    else:
        yield Styled(f"Deleted {deletion.describe()}.", GOOD)
    for warning in deletion.warnings:
        yield Styled(f"Not all is covered: {warning}", WARNING)


def _delete_if_confirmed(target: Target, choice: ChunkFilter, peers: PeerErasure) -> "_Deletion":
    """Tell the user how much would be deleted, and raise unless they agree."""
    if not sys.stdin.isatty():
        raise SettingError("this deletes chunks: add --yes, or --dry-run to count them")
    trial = _Deletion(target, choice, peers, pretend=True)
    trial.run()
    if trial.has_matched or peers.directories:
        elsewhere = ", and what matches on all peers" if peers.directories else ""
        question = f"Delete {trial.describe()}, in {printable(str(target))}{elsewhere}? [y/N] "
    elif choice.salt or choice.request_label:
        # The chunks may have been evicted, while the history still has digests of their prompts.
        question = "No chunk matches. Delete the history of misses all the same? [y/N] "
    else:
        return trial
    print(question, end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise SettingError("nothing was deleted")
    deletion = _Deletion(target, choice, peers, pretend=False)
    deletion.run()
    return deletion


class _Deletion:
    """One pass that deletes the chunks of `choice`, or with `pretend` only counts them."""

    def __init__(
        self, target: Target, choice: ChunkFilter, peers: PeerErasure, pretend: bool
    ) -> None:
        self.amounts = {tier: {"chunks": 0, "bytes": 0} for tier in ("memory", "disk", "remote")}
        self.warnings = list(target.warnings)  # Each names copies that the pass may have missed.
        self._target = target
        self._choice = choice
        self.peers = peers
        self._pretend = pretend
        self._keys: list[bytes] = []  # The chunks that were found in the remote tier.

    @property
    def has_matched(self) -> bool:
        return any(amount["chunks"] for amount in self.amounts.values())

    def run(self) -> None:
        self._warn_of_other_copies()
        # Memory goes first, because that cancels its writes to the lower tiers.
        self._clear_memory()
        self._clear_disk()
        if not self._pretend:
            self.peers.erase()  # This goes before the remote tier, to which peers may write.
        self.warnings += self.peers.warnings
        self._clear_remote()
        if self._pretend:
            return
        self._target.forget(self._keys)
        # A request may have read a chunk from a lower tier meanwhile, so memory goes once more.
        self._target.ask(messages.Erase(self._choice, pretend=False))
        if history.is_erased_by(self._choice):
            for folder in self._target.folders:
                history.delete_file(folder)

    def describe(self) -> str:
        """The amounts as text. The disk is named even if it had no chunks."""
        return ", ".join(
            f"{format_chunks(amount['chunks'], amount['bytes'])} from {tier}"
            for tier, amount in self.amounts.items()
            if amount["chunks"] or tier == "disk"
        )

    def _warn_of_other_copies(self) -> None:
        for owner in self._target.out_of_reach():
            self.warnings.append(
                f"{owner} cannot be reached from here, and keeps its copies in memory"
            )
        for status in self._target.stores.values():
            remote = status.tiers.get("remote")
            if remote and not self._target.settings.remote_url:
                self.warnings.append(f"{remote.url} keeps its copies; name it with --remote-url")

    def _clear_memory(self) -> None:
        for chunks, size in self._target.ask(messages.Erase(self._choice, self._pretend)):
            self._count("memory", chunks, size)
        if self._pretend:
            return
        # Writes that had already begun must reach the lower tiers before those are searched.
        for store in self._target.stores:
            with suppress(StoreError):  # A busy store may never run out of chunks to write.
                store.ask(messages.Flush())

    def _clear_disk(self) -> None:
        chosen = self._choose_files()
        if self._pretend:
            list(chosen)
        else:
            self._target.delete(chosen)

    def _choose_files(self) -> Iterator[catalog.Entry]:
        """Count and yield the files that match."""
        unreadable = 0
        for entry in self._target.entries(tidy=not self._pretend):
            if self._choice.matches(entry.header):
                self._count("disk", 1, entry.size)
                yield entry
            elif not entry.header:
                unreadable += 1
        if unreadable:
            self.warnings.append(f"{unreadable} chunks have no readable header; use `ucm verify`")

    def _clear_remote(self) -> None:
        url = self._target.settings.remote_url
        if not url:
            return
        try:
            erased = catalog.erase_remote(url, self._choice, self._pretend)
            for key, size in progress(erased, "Chunks in the remote tier"):
                self._count("remote", 1, size)
                self._keys.append(key)
        except StoreError as error:
            self.warnings.append(str(error))

    def _count(self, tier: str, chunks: int, size: int) -> None:
        self.amounts[tier]["chunks"] += chunks
        self.amounts[tier]["bytes"] += size
