"""What a checkpoint says about its run: the config, the fingerprint, the history, and how far the run has come.

Reports, trackers and refusals take their values from fingerprints and histories, so secrets are kept out of those. A
secret may thus also change on a resume. The saved config keeps it, since a resume needs it.
"""

import dataclasses
import datetime
import shlex
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from runner.system import secrets

_FROM_THE_USER = ("config.", "built.", "env.registered_kwargs")


@dataclasses.dataclass(frozen=True)
class Record:
    """The metadata of a checkpoint. None of it is part of the state's digest.

    Attributes:
        run: Identifies the run through moves and copies.
        config: The gin text that resumes it.
        customized: The fingerprint's config keys that differ from their default.
        harmless: The fingerprint's keys that were declared harmless.
        bookkeeping: How far logging and evaluation have come.
    """

    step: int
    run: str
    config: str
    fingerprint: dict[str, Any]
    customized: list[str]
    harmless: list[str]
    history: list[dict[str, Any]]
    bookkeeping: dict[str, Any]


def event_at(step: int, machine: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that every history entry has. `machine` has the keys of a fingerprint."""
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    return {"step": step, "time": now, **{key: machine[key] for key in ("host", "cpu", "device")}}


def name_of_run(record: Record) -> str:
    """`Run.name`, or else the name of the config files with which it was last started, or else its agent's."""
    names = (event.get("name") for event in reversed(record.history))
    return str(record.fingerprint.get("config.Run.name") or next(filter(None, names), record.fingerprint.get("agent")))


def inexact_from(history: Sequence[Mapping[str, Any]]) -> int | None:
    """The first step from which a run may differ from one that never stopped."""
    return next((each["step"] for each in history if each.get("accepted") or "bits_may_differ_from_step" in each), None)


def last_resume(history: Sequence[Mapping[str, Any]]) -> str | None:
    """The outcome of playing the witness at the run's last resume, if it has had one."""
    resumes = [each for each in history if each["event"] == "resume"]
    return str(resumes[-1].get("witness", {}).get("outcome", "not compared")) if resumes else None


def is_pruned(history: list[dict[str, Any]]) -> bool:
    return any(event.get("event") == "prune" for event in history)


class Goal(NamedTuple):
    """When a run is to end: `Run.steps` and `Run.stop_at_return`, and whether it has evaluations."""

    steps: int
    stop_at_return: float | None = None
    is_evaluated: bool = False

    @classmethod
    def of(cls, fingerprint: dict[str, Any]) -> "Goal":
        steps, is_evaluated = int(fingerprint["config.Run.steps"]), bool(fingerprint.get("config.Evaluation.every"))
        return cls(steps, fingerprint.get("config.Run.stop_at_return"), is_evaluated)

    def is_met_by(self, evaluation_return: float) -> bool:
        return self.stop_at_return is not None and evaluation_return >= self.stop_at_return


@dataclasses.dataclass
class Bookkeeping:
    """What the logs and the checks need in order to go on seamlessly. It cannot influence training.

    Attributes:
        evaluation_due: An evaluation that the schedule asks for at this step has not been logged yet.
        is_scored: The policy of this step has been evaluated, or needs no score, as at the start.
        has_final_evaluation: The log ends on an evaluation that only the end of the run asked for.
        last_return: That of the scheduled evaluation at this step, if there was one.
        stopped_by: The callback that ended the run at this step, and the `Run.steps` of that time.
        rehearsed: What the run had lived through at its last rehearsal, if it has had one.
        varying: The names of the numbers that differ at every build of the agent or the environment.
        unrepeatable: The names of the logged values that differ at every resume, such as a speed.
    """

    log_lines: int = 0
    evaluation_due: bool = False
    is_scored: bool = True
    has_final_evaluation: bool = False
    last_return: float | None = None
    stopped_by: tuple[str, int] | None = None
    has_success: bool = False
    learning_totals: dict[str, list[float]] = dataclasses.field(default_factory=dict)  # Sum and count.
    logged_episodes: int = 0
    episode_totals: dict[str, list[float]] = dataclasses.field(default_factory=dict)  # Of those since.
    has_updated: bool = False
    has_ended_an_episode: bool = False
    rehearsed: list[str] | None = None
    varying: list[str] = dataclasses.field(default_factory=list)
    unrepeatable: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def read(cls, saved: dict[str, Any]) -> "Bookkeeping":
        return cls(**{field.name: saved[field.name] for field in dataclasses.fields(cls) if field.name in saved})

    def early_end(self, goal: Goal) -> str | None:
        """Why the run ends at this step, even if it is short of its steps."""
        if self.last_return is not None and goal.is_met_by(self.last_return):
            return f"its evaluation return of {self.last_return:,g} reached Run.stop_at_return"
        if self.stopped_by and goal.steps <= self.stopped_by[1]:
            return f"the callback {self.stopped_by[0]} stopped it"
        return None

    def is_trained(self, step: int, goal: Goal) -> bool:
        return step >= goal.steps or self.early_end(goal) is not None

    def is_finished(self, step: int, goal: Goal) -> bool:
        return self.is_trained(step, goal) and not self.lacks_score(goal) and not self.evaluation_due

    def lacks_score(self, goal: Goal) -> bool:
        return goal.is_evaluated and not self.is_scored

    def going_on(self, step: int, goal: Goal) -> "Bookkeeping":
        """For a run that trains on: without what it noted only because it had ended here."""
        if self.is_trained(step, goal):
            return self
        return dataclasses.replace(
            self,
            log_lines=self.log_lines - self.has_final_evaluation,
            is_scored=self.is_scored and not self.has_final_evaluation,
            has_final_evaluation=False,
            stopped_by=None,
        )


def private_fingerprint(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: private_value(key, value)
        for key, value in values.items()
        if not (key.startswith("data.") and secrets.is_secret_file(key.removeprefix("data.")))
    }


def private_command(arguments: list[str]) -> str:
    return shlex.join(map(secrets.hidden_in_code, arguments))


def private_value(key: str, value: Any) -> Any:
    return secrets.hidden(value, key) if key.startswith(_FROM_THE_USER) else value
