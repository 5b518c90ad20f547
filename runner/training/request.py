"""What a user asked for, and the config and folder that follow from it."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from runner.config import binding, reading, settings
from runner.config.values import Binding, Config, flags_for_secrets
from runner.envs.settings import Environment
from runner.storage import run_folder
from runner.storage.checkpoint import catalog, locate, recovery
from runner.storage.checkpoint.files import Checkpoint
from runner.storage.checkpoint.manifest import Record
from runner.system.errors import UsageError, require
from runner.system.secrets import HIDDEN

_REVISION = "Environment.revision"


def with_revision_of(record: Record, config: Config) -> Config:
    """A run keeps the Environment.revision that it began with, unless the config names one."""
    revision = record.fingerprint.get("env.revision", Environment.revision)
    if revision == Environment.revision or any(key.endswith(_REVISION) for key in config.bindings):
        return config
    return config.overlaid({_REVISION: Binding(revision, reading.SAVED)})


@dataclasses.dataclass(frozen=True)
class Request:
    """The train flags. `shorthands` holds those, like --seed, that are short for a binding.

    `arguments` is the command line, and `caller` the file descriptor that leads to the callbacks of `runner.train`.
    """

    files: Sequence[str] = ()
    bindings: Sequence[str] = ()
    shorthands: dict[str, Binding] = dataclasses.field(default_factory=dict)
    base_dir: Path | None = None
    mirror: str | None = None
    device: str = "auto"
    accept: Sequence[str] = ()
    strict: bool = False
    fresh: bool = False
    dry_run: bool = False
    allow_imports: bool = False
    debug: bool = False
    arguments: Sequence[str] = ()
    caller: int | None = None

    def given_config(self) -> Config:
        return reading.read_config(self.files, self.bindings).overlaid(self.shorthands)

    def saved_config(self, run: Path) -> Config:
        """The run's own config under the flags."""
        if not run_folder.holds_run(run):
            raise UsageError(
                f"There is no run to resume in {run}: looked for {catalog.CHECKPOINTS}/step-*. "
                f"To start one, add --gin FILE.{locate.nearby(run)}"
            )
        saved = catalog.readable(run, "step") or catalog.readable(run) or [recovery.newest_intact(run).checkpoint]
        config = self.config_from(saved[0])
        if self.fresh and _REVISION in config.bindings and config.bindings[_REVISION].origin == reading.SAVED:
            del config.bindings[_REVISION]
        return config

    def config_from(self, checkpoint: Checkpoint) -> Config:
        """The checkpoint's own config under the flags."""
        return with_revision_of(checkpoint.record, self.stored_config(checkpoint.record.config, checkpoint.path))

    def stored_config(self, text: str, place: Path) -> Config:
        foreign = binding.foreign_modules(text)
        other_way = "; or pass the config yourself with --gin" if self.base_dir else ""
        require(
            self.allow_imports or not foreign,
            f"The config saved in {place} imports {', '.join(foreign)}, which runs that code. "
            f"If you trust it, add --allow_imports{other_way}.",
        )
        config = reading.read_config((), self.bindings, stored=text).overlaid(self.shorthands)
        flags = flags_for_secrets(config)
        require(not flags, f"{place} was exported without its secrets. Fill in each {HIDDEN} and add:  {flags}")
        return config

    def default_folder(self, config: Config) -> Path:
        binding.bind_known(config)
        return run_folder.default_folder(self.files, Environment().id, settings.Run().seed)
