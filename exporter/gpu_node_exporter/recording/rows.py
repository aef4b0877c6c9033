"""Turns a log's lines into each GPU's times and values."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise, repeat
from typing import NamedTuple, TypeVar

from gpu_node_exporter.recording.header import Header
from gpu_node_exporter.recording.numbers import (
    BadCell,
    Numbers,
    find_decimal_mark,
    is_missing,
    quoted,
)
from gpu_node_exporter.recording.tally import Column, Device, Identity, Tally
from gpu_node_exporter.recording.timestamps import Timestamps

T = TypeVar("T")
Key = tuple[str, ...]

MAX_GPUS = 1024
_SAMPLE_LINES = 2000
_INDEX = re.compile(r"(?:gpu|cuda)?[ :_#-]?([0-9]{1,4})(?:[.,]0+)?", re.I)
_TRUE = ("1", "true", "1.0", "1,0", "1.00", "1,00")


class Options(NamedTuple):
    """What a log can't say for itself. `report --help` describes each."""

    columns: Sequence[str] = ()
    gpu_count: int | None = None
    decimal: str | None = None
    date_order: str | None = None
    skip_bad_lines: bool = False


class Block(NamedTuple):
    """Converted rows, by column."""

    keys: list[Key]
    times: list[int] | None
    figures: dict[str, Column]
    simulated: bool


def _text(cell: str) -> str:
    """A name or an id, without the apostrophe that keeps a spreadsheet from running it."""
    return "" if is_missing(cell) else cell.strip().removeprefix("'")


def _identity(key: Key) -> Identity:
    node, id, uuid, name = map(_text, key)
    index = _INDEX.fullmatch(id)
    return Identity(node, str(int(index[1])) if index else id, uuid, name)


def _pick(column: Sequence[T], places: list[int] | slice) -> Sequence[T]:
    return column[places] if isinstance(places, slice) else [column[place] for place in places]


class RowReader:
    """`sample` is the first lines, which show how the log writes numbers and dates."""

    def __init__(
        self, header: Header, sample: list[str], tally: Tally, options: Options, host: bool
    ) -> None:
        self._header, self._tally, self._host = header, tally, host
        self._identities: dict[Key, Identity] = {}
        self._gpu_count, self._position = options.gpu_count, 0
        self._named = bool(header.roles.keys() & {"id", "uuid"})
        head = self._head(sample)
        cells = (cell for _, match in header.figures for cell in head[match.place])
        usual = "." if header.delimiter == "," else None
        decimal = options.decimal or find_decimal_mark(cells) or usual
        self._numbers = {
            figure.name: (
                place,
                Numbers(header.headings[place], figure.quantity, unit, decimal, head[place]),
            )
            for figure, (_, place, unit) in header.figures
        }
        self._timestamps = Timestamps(self._stamps(head) or (), options.date_order, decimal)
        if self._named and self._gpu_count:
            raise BadCell("--gpu-count is for a log that doesn't say which GPU a row is of")
        if not (host or self._named or self._gpu_count):
            self._expect_one_gpu(head)

    def convert(self, lines: Sequence[str]) -> Block:
        """Raises BadCell if any line is at fault, and then the tally is as it was."""
        columns, roles = self._header.columns(lines), self._header.roles
        stamps = self._stamps(columns)
        times = None if stamps is None else self._timestamps(stamps)
        figures: dict[str, Column] = {
            name: list(map(numbers.__getitem__, columns[place]))
            for name, (place, numbers) in self._numbers.items()
        }
        parts = (
            columns[roles[r]] if r in roles else repeat("", len(lines)) for r in Identity._fields
        )
        keys: list[Key] = list(zip(*parts, strict=True))
        self._identify(set(keys).difference(self._identities))
        flags = set(columns[roles["simulated"]]) if "simulated" in roles else set()
        return Block(keys, times, figures, any(flag.strip().lower() in _TRUE for flag in flags))

    def add(self, block: Block) -> None:
        self._tally.utc |= self._timestamps.utc
        self._tally.simulated |= block.simulated
        for device, places in self._places(block.keys).items():
            # GPUs usually take turns, and a slice is much faster than picking each row.
            turns = range(places[0], len(block.keys), places[1] - places[0]) if places[1:] else None
            rows = slice(turns.start, None, turns.step) if turns and places == [*turns] else places
            device.add(
                _pick(block.times, rows) if block.times else None,
                {name: _pick(column, rows) for name, column in block.figures.items()},
            )

    def _identify(self, keys: set[Key]) -> None:
        found = {key: _identity(key) for key in keys}
        for key, identity in found.items():
            if self._named and not (identity.id or identity.uuid):
                raise BadCell(f"{quoted(key[1] or key[2])} doesn't say which GPU the row is of")
        if len(self._identities) + len(found) > MAX_GPUS:
            raise BadCell(f"more than {MAX_GPUS} GPUs: is the index column a row number?")
        self._identities |= found

    def _places(self, keys: list[Key]) -> dict[Device, list[int]]:
        if self._host:
            return {self._tally.host: list(range(len(keys)))}
        identities = map(self._identities.__getitem__, keys)
        if count := self._gpu_count:
            numbered = enumerate(identities, self._position)
            devices = [self._tally.gpu(found._replace(id=str(n % count))) for n, found in numbered]
            self._position += len(keys)
        else:
            known = {key: self._tally.gpu(self._identities[key]) for key in dict.fromkeys(keys)}
            devices = list(map(known.__getitem__, keys))
        places = defaultdict(list)
        for place, device in enumerate(devices):
            places[device].append(place)
        return places

    def _stamps(self, columns: Sequence[Sequence[str]]) -> Sequence[str] | None:
        roles = self._header.roles
        parts = [columns[roles[role]] for role in ("date", "timestamp") if role in roles]
        if len(parts) < 2:
            return parts[0] if parts else None
        # Beside a date, the other column may be the time of day or a whole timestamp.
        return [
            f"{day} {time}" if re.match(r"\s*[0-9]{1,2}:", time) else time
            for day, time in zip(*parts, strict=True)
        ]

    def _head(self, sample: list[str]) -> list[list[str]]:
        """The columns of the lines that have the right number of fields."""
        head: list[list[str]] = [[] for _ in self._header.headings]
        for line in sample[:_SAMPLE_LINES]:
            try:
                for column, (cell,) in zip(head, self._header.columns([line]), strict=True):
                    column.append(cell)
            except BadCell:
                continue
        return head

    def _expect_one_gpu(self, head: list[list[str]]) -> None:
        """Several GPUs show as rows that come in bursts."""
        advice = "pass --gpu-count with the number of GPUs that take turns in it"
        if "timestamp" not in self._header.roles and "date" not in self._header.roles:
            self._tally.note(f"the log has no index column, so it counts as one GPU; or {advice}")
        if "node" in self._header.roles:
            return
        times = []
        for stamp in self._stamps(head) or ():
            try:
                times += self._timestamps([stamp])
            except BadCell:
                continue
        steps = sorted(abs(after - before) for before, after in pairwise(times))
        if steps and 5 * steps[len(steps) // 4] <= steps[len(steps) * 19 // 20]:
            raise BadCell(f"the rows seem to be of several GPUs, but there is no index: {advice}")
