"""`ucm resize`: changes the sizes and limits of a running store."""

import argparse

from ucm import output
from ucm.cli.common import PROBLEM, Commands, add_command, show
from ucm.cli.help import add_examples
from ucm.cli.stores import NO_STORE, add_store_flag, find_stores
from ucm.settings import SettingError, format_size, read_settings
from ucm.store import StoreError, messages
from ucm.store.running import Store

# These are the settings that can change, each with its flag's placeholder and meaning.
FLAGS = {
    "cpu_size": ("SIZE", "the memory tier's size, such as 16GiB; at most the size it began with"),
    "disk_size": ("SIZE", "the disk tier's quota, such as 2TB"),
    "tenant_share": (
        "SHARE",
        "the part of a full tier past which a tenant is evicted first, such as 25%%; 0 is none",
    ),
    "disk_writes_per_day": (
        "SIZE",
        "the most that the disk tier writes in a day, such as 4TB; 0 for no limit",
    ),
}


def add_to(commands: Commands) -> None:
    about = "change a running store's sizes until it restarts; exits with 1 if it refuses"
    parser = add_command(commands, "resize", about, _run)
    for name, (placeholder, about) in FLAGS.items():
        flag = f"--{name.replace('_', '-')}"
        parser.add_argument(flag, metavar=placeholder, help=f"{about} (default: unchanged)")
    add_store_flag(parser)
    examples = {
        "Trade memory for disk.": "ucm resize --cpu-size 16GiB --disk-size 2TB",
        "Keep each tenant to a quarter of a full tier.": "ucm resize --tenant-share 25%",
    }
    add_examples(parser, examples)


def _run(arguments: argparse.Namespace) -> int:
    given = {name: getattr(arguments, name) for name in FLAGS if getattr(arguments, name)}
    if not given:
        raise SettingError("name a new size, as with --disk-size 2TB")
    settings = read_settings(given, environ={})
    changes = {name: getattr(settings, name) for name in given}
    if changes.get("disk_size") == 0:
        raise SettingError("--disk-size cannot be 0: only a restart turns the disk tier off")

    store = _only_store(arguments.store)
    refusal = store.ask(messages.Resize(**changes))
    changed = {} if refusal else changes
    in_effect = dict(changed)
    outcomes = {name: f"{name} is now {text}" for name, text in given.items()}
    if "disk_size" in changed:
        # Stores that use one folder all keep to the largest of their quotas.
        quota = store.ask(messages.Status()).tiers["disk"].capacity or 0
        if quota > changed["disk_size"]:
            in_effect["disk_size"] = quota
            outcomes["disk_size"] = (
                f"the quota stays {format_size(quota)}, which another store on its folder keeps; "
                f"{given['disk_size']} holds once that one has been resized too, or has ended"
            )
    result = {"store": store.name, "changed": changed, "in_effect": in_effect, "refusal": refusal}
    outcome = f"nothing has changed: {refusal}" if refusal else ", ".join(outcomes.values())
    style = output.BAD if refusal else output.GOOD
    show(arguments, result, [output.Styled(f"{store.name}: {outcome}", style)])
    return PROBLEM if refusal else 0


def _only_store(name: str | None) -> Store:
    stores = find_stores(name)
    if not stores:
        raise StoreError(NO_STORE)
    if len(stores) > 1:
        names = ", ".join(store.name for store in stores)
        raise StoreError(f"name one store with --store: {names}")
    return stores[0]
