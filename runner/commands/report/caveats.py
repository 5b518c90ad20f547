"""What a reader should know before trusting a comparison. The report calls these warnings, and its JSON `flags`."""

import fnmatch
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from runner.commands.report.logs import RunLog
from runner.commands.report.selection import Group, short_key, split
from runner.fingerprint.messages import show
from runner.fingerprint.tasks import log_key, title_of
from runner.fingerprint.verdict import REPLAY, WITNESS
from runner.system.text import MAX_LISTED, counted, listing
from runner.training.logged_scores import cut_in_words
from runner.walk.baseline import PREFIX as UNSAVED

_SUITE_PROTOCOL = ("env.sticky_actions", "env.frameskip", "config.Atari.*")
_TASK_PROTOCOL = (
    *("env.actions", "env.rom", "env.time_limit", "env.wrappers", "env.registered_kwargs"),
    *("data.*", "env.revision", "env.obs_type", "config.Environment.kwargs", "config.Environment.max_episode_steps"),
)
_EVALUATION_PROTOCOL = ("config.*_eval",)
_LEAST_SEEDS = 3


class Caveat(NamedTuple):
    kind: str
    text: str


def find_caveats(groups: Sequence[Group], source: str, shown: Sequence[str], until: int | None) -> Iterator[Caveat]:
    """`source` ranks the groups, and is one of those that are `shown`."""
    runs = [run for group in groups for run in group.runs]
    names = {run: group.name for group in groups for run in group.runs}
    for suite, members in split(runs, lambda run: run.suite).items():
        yield from _missing_seeds(members, names, source)
        yield from _few_seeds(members, names, source)
        yield from _unequal_budgets(suite, members, names, source, until)
        yield from _mixed_protocols(
            suite, members, names, _SUITE_PROTOCOL if source == "train" else _SUITE_PROTOCOL + _EVALUATION_PROTOCOL
        )
    for task, members in split(runs, lambda run: run.task).items():
        yield from _mixed_protocols(task, members, names, _TASK_PROTOCOL)
        for each in shown:
            yield from _mixed_tasks(task, [run for run in members if each in run.results], names, each)
    for each in shown:
        yield from _cut_episodes([run for run in runs if each in run.results], each)
    if early := [run for run in runs if run.has_ended_early and until is None]:
        yield Caveat("ended early", listing(f"{run.path} (step {run.reached:,})" for run in early) + ".")
    if until is None and (short := [run for run in runs if run.reached < run.budget and not run.has_ended_early]):
        yield Caveat("unfinished", listing(f"{run.path} ({run.reached / run.budget:.0%})" for run in short) + ".")
    for run in runs:
        yield from _accepted_changes(run)
        yield from _inexact_resumes(run)
        yield from _changed_tasks(run, shown)
        if run.not_finite:
            yield Caveat("not finite", f"{run.path} has {counted(run.not_finite, 'value')} that no score includes.")
        if run.lost_lines:
            yield Caveat("short log", f"{run.path} has lost {run.lost_lines:,} lines of its log.")


def _played(run: RunLog, source: str) -> str:
    score, trained_on, *_ = run.results[source]
    return run.task if score.task.id == trained_on.id else f"{score.task.id} (trained on {run.task})"


def _missing_seeds(runs: Sequence[RunLog], names: dict[RunLog, str], source: str) -> Iterator[Caveat]:
    """Finds missing seeds. Each group should have as many on each task as the fullest group and task of the suite."""
    cells = split(runs, lambda run: (names[run], run.task))
    tasks, expected = sorted({run.task for run in runs}), {run.seed for run in runs}
    most = max(map(len, cells.values()))
    if len(expected) == most and max(expected) - min(expected) + 1 < 1.5 * most:
        # A gap in otherwise consecutive seeds, as in 0, 1 and 3, counts as a missing seed.
        expected = set(range(min(expected), max(expected) + 1))
        most = len(expected)

    def lack(name: str, task: str) -> str:
        seeds = {run.seed for run in cells.get((name, task), ())}
        if not seeds:
            return "has no run"
        if len(seeds) == most:
            return "has a single seed, and so no interval," if most == 1 else ""
        if len(expected) > most:
            return f"has {len(seeds)} of {most} seeds"
        return f"lacks {'seeds' if most - len(seeds) > 1 else 'seed'} {listing(sorted(expected - seeds))}"

    for name in dict.fromkeys(names[run] for run in runs):
        for text, places in split(tasks, lambda task: lack(name, task)).items():  # noqa: B023
            if text:
                played = (_played(cells[name, task][0], source) if (name, task) in cells else task for task in places)
                yield Caveat("missing seeds", f"{name} {text} on {listing(played)}.")


def _few_seeds(runs: Sequence[RunLog], names: dict[RunLog, str], source: str) -> Iterator[Caveat]:
    cells = split(runs, lambda run: (names[run], run.task))
    if max(map(len, cells.values())) > 1:  # Otherwise there is no interval.
        few = [cell for cell, seeds in cells.items() if len(seeds) < _LEAST_SEEDS]
        for name, some in split(few, lambda cell: cell[0]).items():
            tasks = listing(_played(cells[cell][0], source) for cell in some)
            yield Caveat(
                "few seeds", f"{name} has fewer than three seeds on {tasks}, so its intervals are far too narrow."
            )


def _cut_episodes(runs: Sequence[RunLog], source: str) -> Iterator[Caveat]:
    def what(run: RunLog) -> str:
        result = run.results[source]
        if result.score.cut != 0:
            return f"{cut_in_words(result.score.cut)}, so the score is not one of whole episodes"
        return "the score is of whole episodes, but not all of the curve" if result.cut_evaluations else ""

    for text, some in split(runs, what).items():
        if text:
            where = f"{title_of(source)} of {listing(run.path for run in some)}"
            yield Caveat(
                "cut episodes", f"{where}: {text}. {log_key(source, 'Evaluation.max_episode_steps')} sets the limit."
            )


def _changed_tasks(run: RunLog, shown: Sequence[str]) -> Iterator[Caveat]:
    for source, (score, _, _, earlier, _) in run.results.items():
        where = f"{title_of(source)} of {run.path}"
        if source in shown and earlier:
            text = f"{where} played {listing(earlier)} before {score.task}. Only the last counts; --step goes back."
            yield Caveat("mixed protocols", text)
        if (
            source in shown
            and source != "train"
            and score.step < run.results.get("eval", run.results[source]).score.step
        ):
            yield Caveat("unequal budgets", f"{where} was last played at step {score.step:,}.")


def _mixed_tasks(where: str, runs: Sequence[RunLog], names: dict[RunLog, str], source: str) -> Iterator[Caveat]:
    def played(run: RunLog) -> str:
        score, trained_on, *_ = run.results[source]
        return "the training task" if score.task == trained_on else str(score.task)

    if len(by_task := split(runs, played)) > 1:
        sides = "; ".join(f"{task} for {_who(some, runs, names)}" for task, some in by_task.items())
        yield Caveat("mixed protocols", f"{title_of(source)} after training on {where} plays {sides}.")


def _unequal_budgets(
    suite: str, runs: Sequence[RunLog], names: dict[RunLog, str], source: str, until: int | None
) -> Iterator[Caveat]:
    by_step = dict(sorted(split(runs, lambda run: run.results[source].score.step).items()))
    if len(by_step) > 1:
        steps = listing(f"{step:,} ({_who(some, runs, names)})" for step, some in by_step.items())
        way_out = f"--step {min(by_step)} compares them at one step." if until is None else "Try --score train."
        where = suite if runs[0].is_atari else " or ".join(dict.fromkeys(_played(run, source) for run in runs))
        yield Caveat("unequal budgets", f"{where} is scored at the steps {steps}. {way_out}")


def _mixed_protocols(
    where: str, runs: Sequence[RunLog], names: dict[RunLog, str], patterns: Sequence[str]
) -> Iterator[Caveat]:
    keys = {key for run in runs for key in run.record.fingerprint}
    for key in sorted({key for pattern in patterns for key in fnmatch.filter(keys, pattern)}):
        values = {run: show(key, run.record.fingerprint[key]) for run in runs if key in run.record.fingerprint}
        by_value = split(values, values.__getitem__)
        if len(by_value) > 1:
            sides = "; ".join(f"{value} for {_who(some, runs, names)}" for value, some in by_value.items())
            yield Caveat("mixed protocols", f"On {where}, {short_key(key)} is {sides}.")


def _who(some: Sequence[RunLog], among: Sequence[RunLog], names: dict[RunLog, str]) -> str:
    """Names whole groups where it can, and otherwise runs. A large majority needs no names."""
    partly = {names[run] for run in set(among) - set(some)}
    named = [run.path if names[run] in partly else names[run] for run in some]
    return f"{len(some):,} runs" if len(set(named)) > MAX_LISTED and 2 * len(some) > len(among) else listing(named)


def _accepted_changes(run: RunLog) -> Iterator[Caveat]:
    for event in run.record.history:
        accepted = [each for each in event.get("differences", ()) if each["key"] in event.get("accepted", ())]
        changes = [
            f"{short_key(key)} from {show(key, each['saved'])} to {show(key, each['current'])}"
            for each in accepted
            if (key := each["key"]) not in ("env.probe", REPLAY, WITNESS) and not key.startswith(UNSAVED)
        ]
        if accepted:
            is_of_env = any(each["key"].startswith("env.") for each in accepted)
            what = ", ".join(changes) or ("how its environment behaves" if is_of_env else "state that was not saved")
            yield Caveat("accepted changes", f"{run.path} changed {what} at step {event['step']:,}.")


def _inexact_resumes(run: RunLog) -> Iterator[Caveat]:
    events = [event for event in run.record.history if "bits_may_differ_from_step" in event]
    causes = [each["key"] for event in events for each in event.get("differences", ()) if each["class"] == "numerics"]
    causes = [key for key in causes if not key.startswith("source.")]  # The version stands for those.
    causes += [REPLAY for event in events if "new_episodes_in_envs" in event]
    if events:
        where = f"from step {events[0]['step']:,}, for a change in {listing(causes)}"
        yield Caveat("inexact resumes", f"{run.path} may differ from a run that never stopped {where}.")
