"""`check`: whether a user's agent and environment resume exactly.

It trains for a short while, and has fresh processes repeat it: once from the start, and once as a rehearsal does.
"""

import argparse
import contextlib
import functools
import time
from typing import TYPE_CHECKING, NamedTuple

from runner.commands.flags import Parser, add_config_flags, add_device_flag, shorthands, whole_number
from runner.commands.output import Output
from runner.config.values import Config
from runner.system.errors import RunnerError, require

if TYPE_CHECKING:
    from runner.fingerprint.witness import Witness
    from runner.training.experiment import Experiment
    from runner.training.rehearsal import Findings
    from runner.training.stepping import Player

# Without --steps, the stop comes after this many steps, three updates and an episode's end, unless time is up first.
_LEAST_STEPS, _LEAST_UPDATES, _SECONDS_BEFORE = 300, 3, 15
_SEED_HINT = "Look for a generator without a seed, the clock, or the order of a set."


class _Result(NamedTuple):
    """`step` and `differs` say where two runs first differ, if they do."""

    passed: bool
    message: str
    step: int | None = None
    differs: tuple[str, ...] = ()


def add_flags(parser: Parser) -> None:
    add_config_flags(parser)
    length = "train this long and stop halfway (default: some way into learning, for 20 s at most)"
    parser.add_argument("--steps", type=whole_number, metavar="N", help=length)
    add_device_flag(parser)


def run(flags: argparse.Namespace) -> Output:
    from runner.system import spared_files
    from runner.training.request import Request

    require(flags.gin, "Nothing to check. Pass --gin FILE.")
    require(
        flags.steps is None or flags.steps > 2, "--steps must be 3 or more, to leave steps on both sides of a stop."
    )
    config = Request(flags.gin, flags.gin_bindings, shorthands(flags)).given_config()
    with spared_files.until_kept():
        result = _check(config, flags.device, flags.steps)
    value = result._asdict() | ({} if result.passed else {"error": result.message})
    return Output(value, result.message, exit_status=0 if result.passed else RunnerError.exit_status)


def _check(config: Config, device: str, steps: int | None) -> _Result:
    from runner.fingerprint import messages
    from runner.storage.record import Bookkeeping
    from runner.training import initial_state, rehearsal
    from runner.training.experiment import Experiment, restart_if_portable
    from runner.training.second_process import NoOutcomeError, run_second_process
    from runner.training.stepping import Length, Player
    from runner.walk.held import differing

    restart_if_portable(config, device)
    experiment = Experiment(config, device)
    with contextlib.closing(experiment.envs):
        if fault := experiment.probe.hook_fault:
            return _Result(False, fault)
        experiment.envs.set_recording(False)
        initial_state.begin(experiment)
        player = Player(experiment, 0)
        before = _train_until_the_stop(player, steps)
        if fault := _side_effect_of_get_state(experiment):
            return _Result(False, fault, player.step)
        rows = steps and max(1, -((player.step - steps) // before.envs))
        resume = rehearsal.Rehearsal(experiment, player, Length(least=rows) if rows else rehearsal.LENGTH)
        player.play(resume.recorder)

    bookkeeping = Bookkeeping(has_updated=before.updates > 0, has_ended_an_episode=before.episodes > 0)
    repeat = functools.partial(run_second_process, experiment, None, len(before.rows))
    try:
        with contextlib.closing(resume):
            repeated = repeat()
            bookkeeping.varying = differing(experiment.held, repeated.held)
            if (found := rehearsal.findings_of(repeated, before, bookkeeping, repeat)).differences:
                return _failure("Two runs with the same seed differ.", found, _SEED_HINT)
            found = resume.finish(bookkeeping)
    except NoOutcomeError as error:
        raise RunnerError(f"Cannot check it in a second process: {error}") from None
    witness = resume.recorder.witness
    if found.differences:
        intro = f"An unbroken run and one resumed at step {witness.step:,} differ."
        return _failure(intro, found, *messages.remedies(found.differences), step=witness.step)
    message = f"Passed: {rehearsal.summary(witness, rehearsal.experience_of(bookkeeping))}"
    if not (before.updates and before.episodes and witness.updates and witness.episodes):
        message += " Shorten the agent's warm-up or the episodes, or raise --steps."
    return _Result(True, message)


def _train_until_the_stop(player: "Player", steps: int | None) -> "Witness":
    from runner.training.stepping import Length

    recorder, deadline = player.record(Length(least=2**62)), time.monotonic() + _SECONDS_BEFORE
    seen = recorder.witness

    def goes_on() -> bool:
        if steps:
            return player.step < steps // 2
        has_all = player.step >= _LEAST_STEPS and seen.updates >= _LEAST_UPDATES and seen.episodes
        return not has_all and time.monotonic() < deadline

    while goes_on():
        player.take_step()
    if not steps or player.step <= steps // 2:
        player.take_step()  # One more, since an agent that has just learned has the least to lose.
    player.drop(recorder)
    return seen


def _side_effect_of_get_state(experiment: "Experiment") -> str | None:
    from runner.interface.packing import leaf_digests

    first, second = (leaf_digests({"agent": experiment.agent.get_state()}) for _ in range(2))
    changed = [name for name in first if first[name] != second.get(name)]
    return f"Calling get_state changes {changed[0]}. It must change nothing." if changed else None


def _failure(intro: str, found: "Findings", *hints: str, step: int | None = None) -> _Result:
    from runner.fingerprint import messages

    message = "\n".join([intro, messages.table(found.differences), *hints])
    if found.mismatch:
        return _Result(False, message, found.mismatch.step, (found.mismatch.part,))
    return _Result(False, message, step, tuple(each.key for each in found.differences))
