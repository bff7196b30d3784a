"""What `ucm status` prints about one store: its gain, its tiers, and its models and tenants."""

from collections.abc import Iterator, Mapping

from ucm.cli import advice, wear
from ucm.cli.common import format_time
from ucm.metrics import describe_gain, format_counts
from ucm.monitor import labelled
from ucm.output import BAD, FAINT, GOOD, TITLE, WARNING, Cell, Part, Styled, Table
from ucm.settings import format_size
from ucm.store.accounts import UNSALTED, Account, Accounts
from ucm.store.protocol import StoreStatus, Tier, TierStatus

# The bytes that have no known owner are mentioned if they are this share of the disk's.
NOTABLE_UNCOUNTED = 0.01


def describe(
    name: str, status: StoreStatus, accounts: Accounts, picks_tenant: bool
) -> Iterator[Part]:
    """Yield the store's sections. `picks_tenant` says that the user has asked for one tenant."""
    engines = "1 engine" if status.engines == 1 else f"{status.engines} engines"
    uptime = format_time(status.uptime_seconds)
    yield Styled(f"{name}: pid {status.pid}, up {uptime}, {engines}", TITLE)
    yield from describe_gain(status.totals)
    for awaited in status.awaited:
        yield Styled(f"An engine is not ready: it waits for {', and '.join(awaited)}.", WARNING)
    for section in (
        _tokens(status),
        _tiers(status),
        _divergences(status),
        _models_and_tenants(status, accounts, picks_tenant),
        _details(status),
    ):
        parts = list(section)
        if parts:
            yield ""
            yield from parts


def _tokens(status: StoreStatus) -> Iterator[Part]:
    hits = labelled(status.totals, "hit_tokens")
    counts = {"hit in vLLM's own cache": status.totals.get(("device_tokens",), 0)}
    counts |= {f"hit in UCM: {tier.label}": hits[tier.label] for tier in Tier if tier.label in hits}
    counts |= {f"missed: {kind}": count for kind, count in advice.missed_by_kind(status).items()}
    total = sum(counts.values())
    if total:
        rows = [[what, f"{count:,}", f"{count / total:.1%}"] for what, count in counts.items()]
        yield Table(rows, ["Prompt tokens", "Count", "Share"], right=[1, 2])
    sentence = advice.advise(status)
    if sentence:
        yield ""
        yield Styled(sentence, TITLE)


def _tiers(status: StoreStatus) -> Iterator[Part]:
    rows = []
    for label, tier in status.tiers.items():
        rows.append(_tier_row(label, tier, ", ".join(status.folders) if label == "disk" else ""))
    for host, tiers in status.hosts.items():
        rows += [_tier_row(label, tier, f"host {host}") for label, tier in tiers.items()]
    yield Table(rows, ["Tier", "State", "Used", "Size", "Where"], right=[2, 3])
    for label, rates in status.estimated_hit_rates.items():
        capacity = status.tiers[label].capacity or 0
        estimates = [
            f"{rate:.0%} with {format_size(round(float(times) * capacity))}"
            for times, rate in rates.items()
        ]
        tiers_meant = "memory alone" if label == "memory" else f"memory and {label} together"
        text = f"The hit rate of {tiers_meant} would be about {', '.join(estimates)} of {label}."
        yield Styled(text, FAINT)


def _tier_row(label: str, tier: TierStatus, where: str) -> list[Cell]:
    if tier.writable:
        state = Styled("ok", GOOD)
    elif tier.readable:
        state = Styled("takes no writes", WARNING)
    else:
        state = Styled("is down", BAD)
    sizes = ["" if size is None else format_size(size) for size in (tier.used, tier.capacity)]
    peers = "" if tier.peers is None else f"other stores: {tier.peers:,}"
    compressing = "compressing" if tier.compresses else ""
    return [label, state, *sizes, ", ".join(filter(None, [where, tier.url, peers, compressing]))]


def _divergences(status: StoreStatus) -> Iterator[Part]:
    rows = []
    for each in status.divergences:
        counts = (each.position, each.requests, each.missed_tokens, each.repeated_tokens)
        rows.append([each.model, *(f"{count:,}" for count in counts)])
    if rows:
        headings = ["Model", "Changed at token", "Requests", "Missed tokens", "Sent before"]
        yield Table(rows, headings, right=range(1, len(headings)))


def _models_and_tenants(
    status: StoreStatus, accounts: Accounts, picks_tenant: bool
) -> Iterator[Part]:
    if accounts.models:
        # The values of a `Client` belong to no model.
        models = {name or "(none)": account for name, account in accounts.models.items()}
        yield _accounts_table("Model", models)
    # Where no request has a salt, the tenants' table would only repeat the models'.
    if picks_tenant or accounts.tenants.keys() - {UNSALTED}:
        if accounts.models:
            yield ""
        yield _accounts_table("Tenant", accounts.tenants)
    if status.tenant_share:
        yield f"Each tenant's share of a full tier is {status.tenant_share:.0%}."
    disk = status.tiers.get("disk")
    if disk and accounts.uncounted_bytes > NOTABLE_UNCOUNTED * (disk.used or 0):
        size = format_size(accounts.uncounted_bytes)
        yield Styled(f"The store has yet to find out whose {size} on its disk are.", FAINT)


def _accounts_table(heading: str, accounts: Mapping[str, Account]) -> Table:
    tiers = list(dict.fromkeys(tier for each in accounts.values() for tier in each.stored_bytes))
    rows = []
    for name, account in accounts.items():
        traffic = account.traffic
        rate = f"{traffic.hit_tokens / traffic.asked_tokens:.1%}" if traffic.asked_tokens else "-"
        sizes = [format_size(account.stored_bytes.get(tier, 0)) for tier in tiers]
        rows.append([name, f"{traffic.hit_tokens:,}", rate, *sizes])
    headings = [heading, "Hit tokens", "Hit rate", *map(str.capitalize, tiers)]
    return Table(rows, headings, right=range(1, len(headings)))


def _details(status: StoreStatus) -> Iterator[Part]:
    rows: list[list[Cell]] = []
    if status.paused:
        rows.append(["paused", Styled(" and ".join(status.paused), WARNING)])
    faults = labelled(status.totals, "faults")
    if faults:
        rows.append(["faults", Styled(format_counts(faults), WARNING)])
    audited = labelled(status.totals, "audited_chunks")
    if audited:
        rows.append(["audits", format_counts(audited)])
    resumed = labelled(status.totals, "resumed_tokens")
    if resumed:
        rows.append(["resumed", f"tokens of preempted requests: {format_counts(resumed)}"])
    if status.pinned_bytes:
        rows.append(["pinned", format_size(status.pinned_bytes)])
    if "disk" in status.tiers:
        rows.append(["disk", wear.describe(wear.wear_by(status))])
    if rows:
        yield Table(rows)
