"""`ucm resize`."""

import argparse

from ucm.cli.common import PROBLEM, Commands, add_command, show
from ucm.cli.status import NO_STORE
from ucm.cli.stores import add_store_flag, find_stores
from ucm.settings import SettingError, format_size, read_settings
from ucm.store import StoreError, messages

FLAGS = {
    "cpu_size": "the pool, up to the size that it began with",
    "disk_size": "the disk tier's quota",
    "tenant_share": "such as 50%%, or 0 for none",
    "disk_writes_per_day": "a size, or 0 for no limit",
}


def add_to(commands: Commands) -> None:
    about = "change a running store's sizes until it restarts; exits with 1 if it refuses"
    parser = add_command(commands, "resize", about, _run)
    for name, about in FLAGS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", help=about)
    add_store_flag(parser)


def _run(arguments: argparse.Namespace) -> int:
    given = {name: text for name in FLAGS if (text := getattr(arguments, name))}
    if not given:
        raise SettingError("name a new size, as with --disk-size 2TB")
    settings = read_settings(given, environ={})
    changes = {name: getattr(settings, name) for name in given}
    if changes.get("disk_size") == 0:
        raise SettingError("--disk-size cannot be 0: only a restart turns the disk tier off")
    if len(stores := find_stores(arguments.store)) != 1:
        names = ", ".join(store.name for store in stores)
        raise StoreError(f"name one store with --store: {names}" if stores else NO_STORE)
    refusal = stores[0].ask(messages.Resize(**changes))
    changed = {} if refusal else changes
    in_effect = dict(changed)
    done = {name: f"{name} is now {text}" for name, text in given.items()}
    if "disk_size" in changed:
        quota = stores[0].ask(messages.Status()).tiers["disk"].capacity or 0
        if quota > changed["disk_size"]:
            in_effect["disk_size"] = quota
            done["disk_size"] = (
                f"the quota stays {format_size(quota)}, which another store on its folder keeps; "
                f"{given['disk_size']} holds once that one has been resized too, or has ended"
            )
    result = {
        "store": stores[0].name,
        "changed": changed,
        "in_effect": in_effect,
        "refusal": refusal,
    }
    outcome = f"nothing has changed: {refusal}" if refusal else ", ".join(done.values())
    show(arguments, result, [f"{stores[0].name}: {outcome}"])
    return PROBLEM if refusal else 0
