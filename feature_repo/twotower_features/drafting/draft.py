"""A first spec from a user's two files, which says what it is unsure of."""

import json
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl
import yaml
from tzfpy import get_tz

from twotower_core.errors import InputError
from twotower_core.spec import Spec
from twotower_core.spec.signature import Location
from twotower_core.spec.tables import Source
from twotower_features.drafting import guesses
from twotower_features.drafting.guesses import by_name
from twotower_features.drafting.opening import Opened, keys_of, open_tables
from twotower_features.export import trial_export
from twotower_features.ingest.fill_down import implied_fill
from twotower_features.ingest.raw_table import RawTable
from twotower_features.ingest.sources.databases import quoted_name
from twotower_features.ingest.tables.places import read_places

_MOST_FEATURES = 12
_FLAG_VALUES = 3
_MOST_KINDS = 8
_PURCHASE = re.compile("order|purchase|buy|transaction|checkout|pay|paid|sale", re.IGNORECASE)
_UNDONE = re.compile("refund|return|cancel|void|chargeback|remove", re.IGNORECASE)


@dataclass
class _Section:
    """The lines about one table, and the columns that they have claimed."""

    table: RawTable
    lines: list[str] = field(default_factory=list)
    claimed: set[str] = field(default_factory=set)
    zone: str | None = None

    def free(self, columns: Sequence[str]) -> list[str]:
        return [column for column in columns if column not in self.claimed]

    def unsure(self, doubt: str) -> None:
        self.lines += _comment(f"UNSURE: {doubt}")

    def propose(self, key: str, columns: Sequence[str]) -> str | None:
        """Name the first column that is free, if there is one, and mention its rivals."""
        if not (columns := self.free(columns)):
            return None
        if rivals := columns[1:4]:
            self.unsure(f"`{key}` could also be {' or '.join(f'`{each}`' for each in rivals)}.")
        self.lines.append(f"{key}: {_scalar(columns[0])}")
        self.claimed.add(columns[0])
        return columns[0]

    def insist(self, key: str, named: Sequence[str], others: Sequence[str]) -> None:
        if not self.free(named):
            self.unsure(f"no column is clearly the `{key}`, so check this one.")
        if not self.propose(key, self.free(named) or others):
            self.lines.append(f"{key}: CHANGE_ME")


def draft_spec(
    events: str | Path,
    items: str | Path | None,
    folder: Path,
    *,
    sql: str | None = None,
    items_sql: str | None = None,
) -> str:
    """Commented YAML, with paths relative to `folder`. Each doubt is a line with `UNSURE`."""
    items = items or (events if items_sql else None)
    first, second = open_tables(
        Source(path=str(events), sql=sql), Source(path=str(items), sql=items_sql) if items else None
    )
    log, catalogue = _section(first, folder), _section(second, folder) if second else None
    links = guesses.item_links(log.table, catalogue.table) if catalogue else []
    _draft_events(log, [ours for ours, _ in links[:1]])
    if catalogue:
        _draft_items(catalogue, [theirs for _, theirs in links[:1]])

    name = re.sub(r"^[^a-z]+|-+$", "", re.sub(r"[^a-z0-9]+", "-", folder.name.lower())[:40])
    zone = log.zone or (catalogue.zone if catalogue else None)
    doubt = "this comes from the coordinates" if zone else "the files do not say"
    lines = [
        f"name: {_scalar(name or 'feed')}",
        *_comment(f"UNSURE: the zone of times that have no offset; {doubt}."),
        f"timezone: {zone or 'UTC'}",
    ]
    for section in filter(None, (log, catalogue)):
        lines += ["", f"{section.table.key}:", *(f"  {line}" for line in section.lines)]
    body = "\n".join(lines) + "\n"
    return "\n".join([*_trial(body, folder), body])


def _section(opened: Opened, folder: Path) -> _Section:
    section = _Section(opened.table)
    keys, doubts = keys_of(opened, folder)
    for key, value in keys.items():
        if key in doubts:
            section.unsure(doubts[key])
        section.lines.append(f"{key}: {_scalar(value) if isinstance(value, str) else _list(value)}")
    return section


def _draft_events(log: _Section, linked: list[str]) -> None:
    table = log.table
    items, others = linked or by_name(table, "item"), guesses.repeating(table)
    users = [column for column in by_name(table, "user") if column not in items[:1]]
    log.insist("user", users, [column for column in others if column not in items[:1]])
    log.insist("item", items, others)
    times = log.free(guesses.time_columns(table))
    if times and (clock := guesses.clock_for(table, times[0])):
        log.propose("date", times[:1])
        log.propose("time", [clock])
    else:
        if times and not guesses.has_clock(table, times[0]):
            log.unsure("these are dates alone. If a column has the hour, add it in `compute`.")
        log.insist("time", times, [])
    if times:
        try:
            table.times_or_null(times[0])
        except InputError as error:
            log.unsure(str(error))
            log.lines += [f'# time_format: "{order}/%Y %H:%M"' for order in ("%d/%m", "%m/%d")]
    _draft_location(log)
    orders = by_name(table, "session")
    log.propose(
        "session",
        [each for each in [*orders, table.continued_by] if each and guesses.recurs(table, each)][
            :1
        ],
    )
    amounts = by_name(table, "value")
    value = log.propose(
        "value", [each for each in amounts if guesses.feature_kind(table, each) == "number"]
    )
    log.propose("query", by_name(table, "query"))
    for column in log.free(by_name(table, "kind"))[:1]:
        kinds = guesses.distinct(table, column)
        if 1 < len(kinds) <= _MOST_KINDS:
            weights = (f"{_scalar(kind)}: {_weight(kind)}" for kind in kinds)
            log.unsure("the weights are a guess. Remove a kind to leave out its rows.")
            log.lines.append(
                f"kind: {{column: {_scalar(column)}, weights: {{{', '.join(weights)}}}}}"
            )
    if context := log.free(by_name(table, "context")):
        log.lines += _comment("Only what is known at the time of a request belongs here.")
        log.lines += ["features:", *(f"  {_scalar(column)}: category" for column in context)]
    _draft_where(log)
    _draft_fill(log, log.claimed - {value}, None, alike=[*users[:1], *times[:1]])


def _draft_where(log: _Section) -> None:
    conditions = dict.fromkeys(log.free(by_name(log.table, "cancelled")), "{} IS NULL")
    for name in log.free(by_name(log.table, "status")):
        if undone := [each for each in guesses.distinct(log.table, name) if _UNDONE.search(each)]:
            listed = ", ".join("'" + each.replace("'", "''") + "'" for each in undone[:_MOST_KINDS])
            conditions[name] = f"coalesce({{}}, '') NOT IN ({listed})"
    if not conditions:
        log.lines.append('# where: "quantity > 0"   # SQL, to drop returns and cancellations')
        return
    column, condition = next(iter(conditions.items()))
    log.unsure("this leaves out cancelled orders.")
    log.lines.append(f"where: {_scalar(condition.replace('{}', quoted_name(column), 1))}")
    log.claimed.add(column)


def _weight(kind: str) -> float:
    return 0 if _UNDONE.search(kind) else 1 if _PURCHASE.search(kind) else 0.2


def _draft_items(catalogue: _Section, linked: list[str]) -> None:
    table = catalogue.table
    if not linked:
        catalogue.unsure("no column here holds the ids that the events refer to.")
    catalogue.insist("id", linked or by_name(table, "item")[:1], table.columns[:1])
    id_column = min(catalogue.claimed, default=None)
    radii = by_name(table, "radius")
    if _draft_location(catalogue):
        catalogue.unsure("check that the radius is in km." if radii else "how far items reach.")
        if not catalogue.propose("radius_km", radii):
            catalogue.lines.append("# radius_km: 10")
    _draft_available(catalogue)
    catalogue.propose("label", by_name(table, "label")[:1])

    kinds = {name: guesses.feature_kind(table, name) for name in catalogue.free(table.columns)}
    # Words and measurements say more about an item than flags do, so flags are the first to go.
    usable = sorted(
        (name for name in kinds if kinds[name]),
        key=lambda name: kinds[name] == "number" and table.raw[name].n_unique() <= _FLAG_VALUES,
    )
    lines = [f"{_scalar(name)}: {kinds[name]}" for name in usable]
    if lines:
        catalogue.lines += _comment("Each is a category, a number, tags or text.")
        catalogue.lines += ["features:", *(f"  {line}" for line in lines[:_MOST_FEATURES])]
        catalogue.lines += (f"  # {line}" for line in lines[_MOST_FEATURES:])
    if unused := [name for name in kinds if not kinds[name]]:
        more = f" and {len(unused) - 10} more" if len(unused) > 10 else ""
        catalogue.lines += _comment(f"Not used: {', '.join(unused[:10])}{more}.")
    _draft_fill(catalogue, {*catalogue.claimed, *usable[:_MOST_FEATURES]}, id_column)


def _draft_available(catalogue: _Section) -> None:
    table = catalogue.table
    states, gone = (guesses.flags(table, by_name(table, role)) for role in ("available", "gone"))
    if len(states) == 1 and not re.search("(?i)active|available", states[0]):
        catalogue.unsure(f"check that `{states[0]}` says whether an item may be offered.")
    if gone and states:
        catalogue.unsure(f"`{gone[0]}` may also say that an item cannot be offered.")
    if not catalogue.propose("available", states) and gone:
        catalogue.unsure(f"check that `{gone[0]}` says that an item cannot be offered.")
        offered = _scalar(f"NOT {quoted_name(gone[0])}::BOOLEAN")
        catalogue.lines += [f"compute: {{offered: {offered}}}", "available: offered"]
    catalogue.claimed.update(states, gone)


def _draft_fill(
    section: _Section, used: set[str], id_column: str | None, alike: Sequence[str] = ()
) -> None:
    fill = implied_fill(section.table, alike=alike, id_column=id_column)
    if fill and (columns := [name for name in fill.columns if name in used]):
        section.lines += _comment("These are written on the first row of each group only.")
        section.lines.append(f"fill_down: {{by: {_scalar(fill.by[0])}, columns: {_list(columns)}}}")


def _draft_location(section: _Section) -> bool:
    lats, lons = by_name(section.table, "lat"), by_name(section.table, "lon")
    if not (lats and lons):
        lats = lons = guesses.points(section.table)[:1]
    if not lats:
        return False
    section.claimed |= {*lats, *lons}
    line = f"location: {{lat: {_scalar(lats[0])}, lon: {_scalar(lons[0])}}}"
    try:
        places = pl.DataFrame(read_places(section.table, Location(lat=lats[0], lon=lons[0])))
    except InputError as error:
        section.unsure(str(error))
        section.lines.append(f"# {line}")
        return False
    if len(lats) > 1:
        section.unsure(f"`{lats[1]}` is a latitude too. Events need the user's place.")
    section.lines.append(line)
    places = places.drop_nulls().gather_every(places.height // 100 + 1)
    zones = {get_tz(lon, lat) for lat, lon in places.rows()}
    section.zone = zones.pop() if len(zones) == 1 else None
    return True


def _trial(draft: str, folder: Path) -> list[str]:
    """What comes of reading the files as drafted."""
    try:
        with trial_export(Spec.parse(yaml.safe_load(draft), folder)) as export:
            summary = export.summary
    except InputError as error:
        return _comment(f"UNSURE: this draft needs an edit before it runs. {error}")
    counts = f"{summary.events:,} events, {summary.users:,} users and {summary.items:,} items"
    doubts = (line for warning in summary.warnings for line in _comment(f"UNSURE: {warning}"))
    return [*_comment(f"Drafted by `twotower init`. It reads {counts}."), *doubts]


def _comment(text: str) -> list[str]:
    printable = "".join(each if each.isprintable() else " " for each in text)
    return textwrap.wrap(printable, 96, initial_indent="# ", subsequent_indent="#   ")


def _list(texts: Sequence[str]) -> str:
    return f"[{', '.join(map(_scalar, texts))}]"


def _scalar(text: str) -> str:
    """Quoted where YAML would take it for anything but this text."""
    is_plain = re.fullmatch(r"[\w./][\w./-]*", text) and yaml.safe_load(text) == text
    return text if is_plain else json.dumps(text, ensure_ascii=not text.isprintable())
