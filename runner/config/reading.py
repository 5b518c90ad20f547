"""Reads gin files as plain data, and says what was probably meant where they are not ours or not valid.

Gin's own reader fails on a byte order mark, and on includes relative to the including file.
"""

import io
import math
import re
import tokenize
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import charset_normalizer
from gin import config_parser

from runner.config.values import Binding, Config, Macro, Reference, transform
from runner.system.console import say
from runner.system.errors import UsageError, did_you_mean, require
from runner.system.project import ROOT, own_packages

_MAX_FILE_BYTES = 2**20
_MAX_FILES = 100
_MAX_MACRO_USES = 10_000
SAVED = "the saved config"  # The origin given to bindings that come from a checkpoint.

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_MACRO_SPELLINGS = (("macro", "value"), ("gin.macro", "value"))  # N/macro.value = 1 is N = 1.
_BINDINGS_FLAG = "--gin_bindings"

# For suggesting valid gin in place of what people often write.
_BINDING = re.compile(r"\s*(?P<key>[\w./]+)\s*=\s*(?P<value>[^#]*?)\s*(#.*)?")
_WORDS = {"true": "True", "yes": "True", "false": "False", "no": "False", "none": "None", "null": "None"}
_MULTIPLES = {"k": 10**3, "m": 10**6, "b": 10**9}
_NAMING_A_CLASS = (".agent", ".optimizer", ".head")
_TAKING_A_DURATION = ("Checkpoints.every", ".worker_timeout")

_DOPAMINES_NAMES = {
    *("DQNAgent", "RainbowAgent", "ImplicitQuantileAgent", "JaxDQNAgent", "JaxRainbowAgent", "JaxFullRainbowAgent"),
    *("Runner", "TrainRunner", "create_agent", "create_continuous_agent", "run_experiment", "run_one_iteration"),
    *("create_atari_environment", "AtariPreprocessing", "create_gym_environment", "create_environment"),
    *("WrappedReplayBuffer", "WrappedPrioritizedReplayBuffer", "WrappedReplayMemory"),
    *("AdamOptimizer", "RMSPropOptimizer"),
}
_DOPAMINE_MANUAL = "docs/dopamine.md has our names for Dopamine's parameters."


def read_config(files: Sequence[str], bindings: Sequence[str] = (), *, stored: str = "") -> Config:
    """Later settings win: first the text that a checkpoint has `stored`, then the files, then `bindings`."""
    reader = _Reader()
    reader.add_text(stored, SAVED, may_include=False)
    for name in files:
        reader.add_file(_find_file(name, [Path()], "--gin"))
    for text in bindings:
        reader.add_text(text, f"{_BINDINGS_FLAG} {text!r}")
    return reader.finish()


def read_texts(texts: Sequence[tuple[str, str]]) -> Config:
    """Reads (source, text) pairs, where the source is the file or flag to name in errors. Later texts win."""
    reader = _Reader()
    for source, text in texts:
        reader.add_text(text, source)
    return reader.finish()


def flattened(name: str, part: str | None = None) -> str:
    """The text of a file, or of this `part` of it, with includes inlined. Macros are kept, so they can be redefined."""
    reader = _Reader()
    reader.add_file(_find_file(name, [Path()], "--gin"), part)
    return reader.text()


def binds(text: str, key: str) -> bool:
    """Whether a text that `flattened` gave has a binding for this key."""
    reader = _Reader()
    reader.add_text(text, key)
    return key in reader.bindings


def file_text(name: str, flag: str) -> str:
    return _decode(_find_file(name, [Path()], flag))


def _find_file(name: str, folders: list[Path], origin: str) -> Path:
    """A user's file wins over the shipped config of the same name."""
    path = Path(name).expanduser()
    places = [folder / path for folder in folders]
    if path.parts[:1] == ("configs",):
        places.append(ROOT / path)
    for place in places:
        if place.exists():
            require(not place.is_dir(), f"{origin}: {name} is a folder. Name a .gin file.")
            return place
    shipped = [str(file.relative_to(ROOT)) for file in (ROOT / "configs").rglob("*.gin")]
    nearby = [str(path.parent / file.name) for file in (folders[0] / path).parent.glob("*.gin")]
    hint = did_you_mean(name, shipped + nearby) or f" Shipped configs: {', '.join(sorted(shipped))}."
    raise UsageError(f"{origin}: there is no file {name}.{hint}")


def _decode(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    require(len(data) <= _MAX_FILE_BYTES, f"{path} is over 1 MiB, too large for a gin file. Is it one?")
    # The first encoding that fits, and not the likeliest: a guess takes some short UTF-8 files for Windows-1252.
    readings = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf)
    text = min(readings, key=lambda reading: _ENCODINGS.index(reading.encoding), default=None)
    require(
        text is not None and "\0" not in str(text),
        f"{path} is not a text file in UTF-8, UTF-16 or Windows-1252. Name a .gin file, or save it as UTF-8.",
    )
    return str(text)


class _Reader:
    def __init__(self) -> None:
        self._imports: dict[str, str] = {}
        self.bindings: dict[str, Binding] = {}
        self._macros: dict[str, Binding] = {}
        self._macro_uses: list[str] = []
        self._open_files: list[Path] = []
        self._files_read = 0

    def add_file(self, path: Path, part: str | None = None) -> None:
        if any(path.samefile(other) for other in self._open_files):
            chain = " -> ".join(map(str, [*self._open_files, path]))
            raise UsageError(f"These configs include each other in a cycle: {chain}. Remove one include.")
        self._files_read += 1
        require(self._files_read <= _MAX_FILES, f"{path}: a config may include at most {_MAX_FILES} files.")
        self._open_files.append(path)
        self.add_text(_decode(path) if part is None else part, str(path))
        self._open_files.pop()

    def add_text(self, text: str, source: str, *, may_include: bool = True) -> None:
        for statement in _statements(text, source):
            origin = f"{source}, line {statement.location.line_num}" if self._open_files else source
            if isinstance(statement, config_parser.IncludeStatement):
                require(may_include, f"{origin} may not include other files.")
                beside = [file.parent for file in self._open_files[-1:]]
                self.add_file(_find_file(statement.filename, [*beside, Path()], origin))
            elif isinstance(statement, config_parser.ImportStatement):
                require(
                    not statement.is_from and not statement.alias,
                    f"{origin}: only the plain form `import module` is supported.",
                )
                self._imports.setdefault(statement.module, origin)
            elif isinstance(statement, config_parser.BindingStatement):
                name = f"{statement.scope}/{statement.selector}" if statement.scope else statement.selector
                if statement.scope and (statement.selector, statement.arg_name) in _MACRO_SPELLINGS:
                    self._macros[statement.scope] = Binding(statement.value, origin)
                elif statement.arg_name:
                    key = f"{name}.{statement.arg_name}"
                    # Moved to the end, so that it also wins over an earlier, longer spelling of the name.
                    self.bindings.pop(key, None)
                    self.bindings[key] = Binding(statement.value, origin)
                else:
                    self._macros[name] = Binding(statement.value, origin)

    def text(self) -> str:
        return Config(self._imports, self._macros | self.bindings).text()

    def finish(self) -> Config:
        _refuse_dopamine_config(Config(self._imports, self.bindings))
        bindings = {
            key: Binding(self._expand(value, origin, ()), origin) for key, (value, origin) in self.bindings.items()
        }
        for name, (_, origin) in self._macros.items():
            if name not in self._macro_uses:
                same_name = [key for key in (*bindings, "Run.seed", "Run.steps") if key.endswith(f".{name}")]
                problem = f"{origin}: {name} has no dot, so it defines a macro, and nothing uses it."
                problem += f" Did you mean {same_name[0]}?" if same_name else " Write Name.parameter = value."
                require(not origin.startswith("--"), problem)
                say(problem)
        return Config(self._imports, bindings)

    def _expand(self, value: Any, origin: str, inside: tuple[str, ...]) -> Any:
        def expand(item: Any) -> Any:
            # An unknown name may still be a constant that an imported module defines.
            if not isinstance(item, Macro) or item.name not in self._macros:
                return item
            self._macro_uses.append(item.name)
            require(item.name not in inside, f"{origin}: the macro {item} is defined in terms of itself.")
            require(
                len(self._macro_uses) <= _MAX_MACRO_USES and len(inside) < 50,
                f"{origin}: the macro {item} expands into too many others.",
            )
            return self._expand(self._macros[item.name].value, origin, (*inside, item.name))

        return transform(value, expand)


class _Placeholders(config_parser.ParserDelegate):
    def configurable_reference(self, name: str, called: bool) -> Reference:
        return Reference(name, called)

    def macro(self, name: str) -> Macro:
        return Macro(name)


def _statements(text: str, source: str) -> Iterator[Any]:
    lines = io.StringIO(text, newline=None).read().split("\n")
    try:
        yield from config_parser.ConfigParser("\n".join(lines) + "\n", _Placeholders())
    except (SyntaxError, tokenize.TokenError, ValueError, TypeError, RecursionError) as error:
        number = getattr(error, "lineno", None)
        if isinstance(error, tokenize.TokenError):
            number = error.args[1][0]
        where = source
        if number and number <= len(lines) and not source.startswith("--"):
            where += f", line {number} ({lines[number - 1].strip()[:100]})"
        line = lines[number - 1] if number and number <= len(lines) else text
        if name := _invisible_character(line):
            raise UsageError(f"{where}: not valid gin: it holds an invisible {name}. Type the line anew.") from None
        if meant := _respelt(line):
            quoted = f'"{meant}"' if source.startswith("--") else meant  # A shell would strip the inner quotes.
            raise UsageError(f"{where}: not valid gin. Write:  {quoted}") from None
        # Python's own message for this error contains a memory address.
        cause = (
            "the value is not a literal" if "<ast." in str(error) else str(error.args[0]).splitlines()[0].rstrip(".")
        )
        raise UsageError(
            f"{where}: not valid gin: {cause}.\n"
            "A binding reads Name.parameter = value; the value is a Python literal (text in quotes, "
            "True, False, None, no arithmetic), @Reference or %MACRO."
        ) from None


def _invisible_character(line: str) -> str | None:
    """The name of one that stands outside quotes and comments, as in a line that was pasted from a web page."""
    code = re.sub(r"""'.*?'|".*?"|#.*| """, "", line)
    return next((unicodedata.name(each).lower() for each in code if unicodedata.category(each) in ("Zs", "Cf")), None)


def _respelt(line: str) -> str | None:
    """The binding as it was probably meant, or None if there is no good guess."""
    parsed = _BINDING.fullmatch(line)
    value = parsed and _respelt_value(parsed["key"], parsed["value"])
    return f"{parsed['key']} = {value}" if parsed and value else None


def _respelt_value(key: str, text: str) -> str | None:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if re.fullmatch(r"\d{1,3}([, ]\d{3})+", text):
        return re.sub("[, ]", "_", text)
    # Where a duration is allowed, 5m is five minutes.
    if re.fullmatch(r"(\d+(\.\d+)?[dhms])+", text) and key.endswith(_TAKING_A_DURATION):
        return repr(text)
    if short := re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmb])", text.lower()):
        return f"{round(float(short[1]) * _MULTIPLES[short[2]]):_}"
    if re.fullmatch(r"[A-Za-z_][\w./:-]*", text):
        return f"@{text}" if key.endswith(_NAMING_A_CLASS) else repr(text)
    return None


def _refuse_dopamine_config(config: Config) -> None:
    """It would otherwise fail on its first import, with no explanation."""
    by_short_key = {".".join(key.rpartition("/")[2].split(".")[-2:]): each for key, each in config.bindings.items()}
    theirs = {key: each for key, each in by_short_key.items() if key.partition(".")[0] in _DOPAMINES_NAMES}
    has_our_agent = "Run.agent" in by_short_key
    not_the_users = (*own_packages(), "dopamine", "gin")
    # A module of the user's may well define a DQNAgent of its own.
    is_users = has_our_agent and any(module.partition(".")[0] not in not_the_users for module in config.imports)
    if not theirs or is_users:
        return
    key, (_, origin) = next(iter(theirs.items()))
    if origin.startswith("--"):
        raise UsageError(f"{origin}: {key} is a parameter of Dopamine, and means nothing here. {_DOPAMINE_MANUAL}")
    raise UsageError(
        f"{origin}: {key} shows that this is a config of Dopamine, whose names mean nothing here.\n"
        "The tables under Names in docs/dopamine.md list our configs and parameters beside Dopamine's."
    )
