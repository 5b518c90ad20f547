"""The scores that count as 0 and as 1 on a task: those of Atari, or those in the user's file."""

import csv
import io
import json
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from runner.fingerprint.tasks import Task
from runner.system.errors import UsageError, require
from runner.system.text import listing

_ATARI_FILE = Path(__file__).parents[1] / "atari57.json"
ATARI_SOURCE = (
    "DeepMind's DQN Zoo (github.com/google-deepmind/dqn_zoo, dqn_zoo/atari_data.py at commit 359945d), "
    "measured with 1 to 30 no-ops at the start and at most 108,000 frames"
)

# Each column's name, and the others by which it is known.
_COLUMNS = (
    ("task", "env", "environment", "game", "id"),
    ("random", "low", "min"),
    ("reference", "high", "max", "human", "expert"),
)
_NUMBER = r"[-+]?((\d{{1,3}}([{thousands}' ]\d{{3}})+|\d+)([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?"


class Baseline(NamedTuple):
    random: float
    human: float

    def normalize(self, scores: np.ndarray) -> np.ndarray:
        """Random play is 0 and the human is 1."""
        return (scores - self.random) / (self.human - self.random)


# What random play and a professional human tester score in the 57 games of the Atari benchmark.
ATARI_57 = {game: Baseline(**scores) for game, scores in json.loads(_ATARI_FILE.read_bytes()).items()}


class _Row(NamedTuple):
    line: int
    task: str
    numbers: list[str]


class References:
    """The file of --reference: a table of tasks, each with the scores that count as 0 and as 1."""

    def __init__(self, file: Path) -> None:
        self.name, self._flag = file.name, f"--reference {file}"
        try:
            text = file.read_text(encoding="utf-8-sig")
        except OSError as error:
            raise UsageError(f"{self._flag}: {error.strerror}.") from None
        except UnicodeError:
            raise UsageError(f"{self._flag} is not text in UTF-8. Save it as CSV UTF-8.") from None
        delimiter, self._rows = self._table(text)
        # The numbers that only one decimal mark can read decide for the others, such as 1,234.
        numbers = [each for row in self._rows for each in row.numbers]
        readable = [{mark for mark in ".," if _number(each, mark) is not None} for each in numbers]
        may_be_comma = delimiter == ";" or any("," in each for each in numbers)
        self._marks = {mark for marks in readable if len(marks) == 1 for mark in marks} or set(
            ".," if may_be_comma else "."
        )

    def baseline(self, task: Task) -> Baseline | None:
        """A row for the task with its kwargs and wrappers, as the report spells it, wins over one for its id."""
        for name in (str(task), task.id):
            rows = [row for row in self._rows if _plain(row.task) == _plain(name)]
            if found := set(map(self._baseline, rows)):
                lines = listing(row.line for row in rows)
                require(len(found) == 1, f"{self._flag}: the lines {lines} give other scores for {name}. Keep one.")
                return found.pop()
        return None

    def require_any(self, tasks: Iterable[Task]) -> None:
        tasks = list(tasks)
        require(
            any(map(self.baseline, tasks)),
            f"{self._flag} has no task of this report, which are {listing(task.id for task in tasks)}. "
            f"It has: {listing(row.task for row in self._rows) or 'none'}.",
        )

    def _table(self, text: str) -> tuple[str, list[_Row]]:
        """Finds the header, and with it the delimiter. A title may stand above it."""
        for delimiter in ",;\t|":
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            try:
                for cells in reader:
                    if places := _columns([re.split(r"[\s_]", cell.strip().lower())[0] for cell in cells]):
                        return delimiter, [self._row(reader.line_num, row, places, len(cells)) for row in reader]
            except csv.Error as error:
                raise UsageError(f"{self._flag}, line {reader.line_num}: {error}.") from None
        raise UsageError(f"{self._flag} needs a header with the columns task, random and reference, each of them once.")

    def _row(self, line: int, cells: list[str], places: list[int], width: int) -> _Row:
        task, *numbers = (cells[place].strip() if place < len(cells) else "" for place in places)
        require(
            not any(map(str.strip, cells[width:])),
            f"{self._flag}, line {line} has more cells than the header. Put quotes around a cell with a comma.",
        )
        return _Row(line, task, numbers)

    def _baseline(self, row: _Row) -> Baseline:
        where, scores = f"{self._flag}, line {row.line}", []
        for text in row.numbers:
            readings = {_number(text, mark) for mark in self._marks} - {None}
            require(readings, f"{where}: {text!r} is not a number like -1234.5.")
            require(
                len(readings) == 1,
                f"{where}: the mark in {text} may part thousands or decimals. Write it as 1234 or as 1.2340.",
            )
            scores.append(readings.pop())
        require(scores[0] != scores[1], f"{where}: the two scores are equal, so nothing lies between them.")
        return Baseline(*scores)  # type: ignore[arg-type]


def _columns(names: list[str]) -> list[int]:
    """The place of each of the three columns, if this is the header."""
    places = [[index for index, name in enumerate(names) if name in known] for known in _COLUMNS]
    # Beside a column with the proper name, one such as "id" is some other column.
    places = [
        [i for i in found if names[i] == known[0]] or found for found, known in zip(places, _COLUMNS, strict=True)
    ]
    return [found[0] for found in places] if all(len(found) == 1 for found in places) else []


def _number(text: str, decimal: str) -> float | None:
    thousands = "," if decimal == "." else "."
    text = re.sub(r"\s", " ", text).replace("\N{MINUS SIGN}", "-").replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    if not re.fullmatch(_NUMBER.format(thousands=thousands, decimal=decimal), text) or re.match(
        rf"[-+]?0[{thousands}]", text
    ):
        return None
    number = float(re.sub(f"[{thousands}' ]", "", text).replace(decimal, "."))
    return number if math.isfinite(number) else None


def _plain(name: str) -> str:
    """Without the module or namespace before an id, and without case and spaces."""
    return re.sub(r"^[\w.]+:|^ALE/|\s", "", name).lower()
