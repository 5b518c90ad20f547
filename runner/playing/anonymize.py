"""Takes out of a record its secrets, and what tells where, and by whom, a run was trained."""

import contextlib
import dataclasses
import getpass
import re
import socket
from typing import Any

from runner.config import registry
from runner.config.binding import split_key
from runner.config.reading import read_config
from runner.config.values import Binding, Config, Macro, flags_for_secrets, parts_of
from runner.storage.checkpoint.manifest import Record
from runner.system.console import say
from runner.system.secrets import HIDDEN

REGISTERED_KWARGS = "env.registered_kwargs"
_NOT_EXPORTED = (
    "host",
    "cores",
    "cpu",
    "numerics.",
    "data.",
    "state.agent",
    "state.parts",
    "state.envs",
    REGISTERED_KWARGS,
)
# A path that is the whole text may hold spaces.
_FOLDERS = re.compile(r"^(~\w*)?/.*/(?=.)|(?<![\w.:/])(~\w*)?/([^\s/]+/)+|(?<=://)/([^\s/]+/)+")


def anonymous(record: Record) -> Record:
    """Without its history and machine. In the config, absolute paths lose their folders, and names are replaced."""
    hosts = [socket.gethostname(), record.fingerprint.get("host"), *(event.get("host") for event in record.history)]
    names = {name for host in hosts if host for name in (host, host.partition(".")[0])}
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        names.add(getpass.getuser())
    longest_first = sorted(names, key=len, reverse=True)
    any_name = re.compile(rf"(?<![^\W_])({'|'.join(map(re.escape, longest_first))})(?![^\W_])")

    def clean(value: Any) -> Any:
        if isinstance(value, dict):  # Its keys name parameters.
            return {key: clean(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(clean, value))
        return any_name.sub("anonymous", _FOLDERS.sub("", value)) if isinstance(value, str) else value

    config = read_config((), stored=record.config).without_secrets()
    if flags := flags_for_secrets(config):
        say(f"The export holds no secret. To `eval` it, fill in each {HIDDEN} and add:  {flags}")
    bindings = {
        key: Binding(clean(each.value), each.origin) if _is_free_text(key) else each
        for key, each in config.bindings.items()
    }
    if changed := [key for key in bindings if bindings[key] != config.bindings[key]]:
        say(
            f"Paths and names were taken out of {', '.join(changed)}. "
            "To `eval` the export, give the values again with --gin_bindings."
        )
    # A default or a %CONSTANT comes from the user's code, which may have read it from anywhere.
    written = {
        f"config.{key}"
        for key, each in config.bindings.items()
        if not any(isinstance(part, Macro) for part in parts_of(each.value))
    }
    fingerprint = {
        key: clean(value) if _may_hold_names(key) else value
        for key, value in record.fingerprint.items()
        if not key.startswith(_NOT_EXPORTED) and (not _may_hold_names(key) or key in written)
    }
    return dataclasses.replace(
        record,
        config=Config(config.imports, bindings).text(),
        fingerprint=fingerprint,
        history=[],
        bookkeeping={key: value for key, value in record.bookkeeping.items() if key in ("score", "has_success")},
    )


def _is_free_text(key: str) -> bool:
    """Our other parameters take fixed words, which must stay even if a host is named like one."""
    _, name, parameter = split_key(key)
    return parameter == "kwargs" or not any(each.is_own for each in registry.matching(name))


def _may_hold_names(key: str) -> bool:
    return key.startswith("config.") and _is_free_text(key.removeprefix("config."))
