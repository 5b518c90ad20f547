"""What a user asked for, and the config and folder that follow from it."""

import contextlib
import dataclasses
import functools
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from runner.config import binding, reading, settings
from runner.config.values import Binding, Config, flags_for_secrets
from runner.envs.lookup import with_rules_of, with_todays_rules
from runner.envs.settings import Environment
from runner.fingerprint.verdict import SCRIPT, is_accepted
from runner.storage.checkpoint import Checkpoint
from runner.storage.finding import holds_run, nearby
from runner.storage.layout import CHECKPOINTS, METRICS, POLICY, default_folder
from runner.storage.saved_run import SavedRun
from runner.system.console import say
from runner.system.errors import UsageError, require
from runner.system.secrets import HIDDEN


@dataclasses.dataclass(frozen=True)
class Request:
    """The train flags. `shorthands` holds those, like --seed, that are short for a binding.

    `program` and `arguments` are the command line after `python`. `caller` is the file descriptor that leads to the
    callbacks of `runner.train`.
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
    program: Sequence[str] = ("-m", "runner")
    arguments: Sequence[str] = ()
    caller: int | None = None

    def given_config(self) -> Config:
        return self._given_config

    def accepts(self, parameter: str) -> bool:
        return is_accepted(parameter, self.accept) or is_accepted(f"config.{parameter}", self.accept)

    def saved_config(self, run: SavedRun) -> Config:
        """The run's own config under the flags."""
        if not holds_run(run):
            raise UsageError(
                f"There is no run to resume in {run}: looked for {CHECKPOINTS}/step-*. "
                f"To start one, add --gin FILE.{nearby(run.location)}"
            )
        saved = run.checkpoints("step") or run.checkpoints() or [run.newest_intact().checkpoint]
        return with_todays_rules(self.config_from(saved[0])) if self.fresh else self.config_from(saved[0])

    def config_from(self, checkpoint: Checkpoint) -> Config:
        """The checkpoint's own config under the flags."""
        if script := checkpoint.record.fingerprint.get(SCRIPT):
            raise UsageError(
                f"{checkpoint} was trained by {script}, which owns its loop, so only that can build it.\n"
                "To train on, or to compare it with this machine:  start that again. Once the run is finished, it "
                "returns at once with the final state, for your own code to score, film or export.\n"
                f"Its weights are in {checkpoint.location / POLICY}."
            )
        return with_rules_of(checkpoint.record.fingerprint, self.stored_config(checkpoint.record.config, checkpoint))

    def stored_config(self, text: str, saved_in: Checkpoint) -> Config:
        foreign = binding.foreign_modules(text)
        other_way = "; or pass the config yourself with --gin" if self.base_dir else ""
        require(
            self.allow_imports or not foreign,
            f"The config saved in {saved_in} imports {', '.join(foreign)}, which runs that code. "
            f"If you trust it, add --allow_imports (in Python, allow_imports=True){other_way}.",
        )
        config = reading.read_config((), self.bindings, stored=text).overlaid(self.shorthands)
        flags = flags_for_secrets(config)
        require(not flags, f"{saved_in} was exported without its secrets. Fill in each {HIDDEN} and add:  {flags}")
        return config

    def folder(self) -> Path | None:
        """The run's, if the flags are enough to tell it."""
        if self.base_dir or not self.files:
            return self.base_dir
        binding.bind_known(self.given_config())
        return default_folder(self.files, Environment().id, settings.Run().seed)

    @functools.cached_property
    def _given_config(self) -> Config:
        """A file may be a pipe, which can be read only once."""
        return reading.read_config(self.files, self.bindings).overlaid(self.shorthands)


@contextlib.contextmanager
def on_scratch_copy(request: Request, *, has_origin: bool) -> Iterator[Request]:
    """For --debug: the request for a copy of the run. It accepts edited source, since a breakpoint is an edit."""
    request = dataclasses.replace(request, debug=True, mirror=None)
    folder = request.folder()
    if folder is None or not (request.files or has_origin or holds_run(SavedRun(folder))):
        yield request  # It will be told what is missing.
        return
    with tempfile.TemporaryDirectory(prefix="debug-") as scratch:
        run, copy = SavedRun(folder), Path(scratch, folder.resolve().name)
        if holds_run(run) and not request.fresh:
            checkpoint = run.newest_intact().checkpoint.path
            shutil.copytree(checkpoint, copy / CHECKPOINTS / checkpoint.name)
            with contextlib.suppress(FileNotFoundError):
                shutil.copy(folder / METRICS, copy)
        say(f"Debugging in {copy}, which is removed at the end. {run} stays as it is.")
        yield dataclasses.replace(request, base_dir=copy, accept=[*request.accept, "source.*"])
