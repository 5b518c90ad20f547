"""What a reader should know before trusting a comparison. The report calls these warnings, and its JSON `flags`."""

import fnmatch
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from runner.commands.report.logs import RunLog, accepted_in
from runner.commands.report.selection import Selection, short_key, split
from runner.fingerprint.messages import show
from runner.fingerprint.tasks import cut_in_words, log_key, title_of
from runner.fingerprint.verdict import REPLAY, WITNESS
from runner.system.text import MAX_LISTED, counted, listing
from runner.walk.baseline import PREFIX as UNSAVED

# Patterns of the fingerprint's keys on which compared runs should agree: all in a suite, and those on one task.
_SUITE_PROTOCOL = ("env.sticky_actions", "env.frameskip", "config.Atari.*")
_EVALUATION_PROTOCOL = ("config.*_eval",)
_TASK_PROTOCOL = ("env.*", "data.*", "config.Environment.kwargs", "config.Environment.max_episode_steps")
# What the agent is shown belongs to its method, and the probe only follows from the other keys.
_NO_TASK_PROTOCOL = (*_SUITE_PROTOCOL, "env.observation*", "env.action_mask", "env.probe")
_LEAST_SEEDS = 3


class Caveat(NamedTuple):
    kind: str
    text: str


def find_caveats(selection: Selection) -> Iterator[Caveat]:
    names = {run: group.name for group in selection.groups for run in group.runs}
    runs, source, shown = list(names), selection.source, selection.sources
    for suite, members in split(runs, lambda run: run.suite).items():
        peers = _Peers(suite, members, names)
        yield from peers.missing_seeds(source)
        yield from peers.few_seeds(source)
        yield from peers.unequal_budgets(source, selection.until)
        yield from peers.mixed_protocols(_SUITE_PROTOCOL + (() if source == "train" else _EVALUATION_PROTOCOL))
    for task, members in split(runs, lambda run: run.task).items():
        yield from _Peers(task, members, names).mixed_protocols(_TASK_PROTOCOL, but=_NO_TASK_PROTOCOL)
        for each in shown:
            yield from _Peers(task, [run for run in members if each in run.results], names).mixed_tasks(each)
    for each in shown:
        yield from _cut_episodes([run for run in runs if each in run.results], each)
    if selection.until is None:
        yield from _short_runs(runs)
    for run in runs:
        yield from _accepted_changes(run)
        yield from _inexact_resumes(run)
        yield from _changed_tasks(run, shown)
        if run.not_finite:
            yield Caveat("not finite", f"{run.saved} has {counted(run.not_finite, 'value')} that no score includes.")
        if run.lost_lines:
            yield Caveat("short log", f"{run.saved} has lost {run.lost_lines:,} lines of its log.")
    for text in selection.left_out:
        yield Caveat("left out", text)


class _Peers:
    """Runs whose scores get compared. `where` is their suite or task, and `names` has the name of each one's group."""

    def __init__(self, where: str, runs: Sequence[RunLog], names: dict[RunLog, str]) -> None:
        self._where, self._runs, self._names = where, runs, names
        self._cells = split(runs, lambda run: (names[run], run.task))

    def missing_seeds(self, source: str) -> Iterator[Caveat]:
        """Each group should have as many on each task as the fullest group and task of the suite."""
        if any(run.seed is None for run in self._runs):
            return
        tasks, expected = sorted({run.task for run in self._runs}), {run.seed or 0 for run in self._runs}
        most = max(map(len, self._cells.values()))
        if len(expected) == most and max(expected) - min(expected) + 1 < 1.5 * most:
            # A gap in otherwise consecutive seeds, as in 0, 1 and 3, counts as a missing seed.
            expected = set(range(min(expected), max(expected) + 1))
            most = len(expected)

        def lack(cell: tuple[str, str]) -> str:
            seeds = {run.seed for run in self._cells.get(cell, ())}
            if not seeds:
                return "has no run"
            if len(seeds) == most:
                return "has a single seed, and so no interval," if most == 1 else ""
            if len(expected) > most:
                return f"has {len(seeds)} of {most} seeds"
            return f"lacks {'seeds' if most - len(seeds) > 1 else 'seed'} {listing(sorted(expected - seeds))}"

        for name in dict.fromkeys(name for name, _ in self._cells):
            for text, cells in split([(name, task) for task in tasks], lack).items():
                if text:
                    yield Caveat("missing seeds", f"{name} {text} on {self._tasks_of(cells, source)}.")

    def few_seeds(self, source: str) -> Iterator[Caveat]:
        if max(map(len, self._cells.values())) > 1:  # Otherwise there is no interval.
            few = [cell for cell, seeds in self._cells.items() if len(seeds) < _LEAST_SEEDS]
            for name, cells in split(few, lambda cell: cell[0]).items():
                tasks = self._tasks_of(cells, source)
                yield Caveat(
                    "few seeds", f"{name} has fewer than three seeds on {tasks}, so its intervals are far too narrow."
                )

    def unequal_budgets(self, source: str, until: int | None) -> Iterator[Caveat]:
        by_step = dict(sorted(split(self._runs, lambda run: run.results[source].score.step).items()))
        if len(by_step) > 1:
            steps = listing(f"{step:,} ({self._who(some)})" for step, some in by_step.items())
            way_out = f"--step {min(by_step)} compares them at one step." if until is None else "Try --score train."
            played = dict.fromkeys(_played(run, source) for run in self._runs)
            where = self._where if self._runs[0].is_atari else " or ".join(played)
            yield Caveat("unequal budgets", f"{where} is scored at the steps {steps}. {way_out}")

    def mixed_protocols(self, patterns: Sequence[str], but: Sequence[str] = ()) -> Iterator[Caveat]:
        keys = {key for run in self._runs for key in run.record.fingerprint}
        for key in sorted(_matching(keys, patterns) - _matching(keys, but)):
            runs = [run for run in self._runs if key in run.record.fingerprint]
            if sides := self._sides({run: show(key, run.record.fingerprint[key]) for run in runs}):
                yield Caveat("mixed protocols", f"On {self._where}, {short_key(key)} is {sides}.")

    def mixed_tasks(self, source: str) -> Iterator[Caveat]:
        def played(run: RunLog) -> str:
            score, trained_on, *_ = run.results[source]
            return "the training task" if score.task == trained_on else str(score.task)

        if sides := self._sides({run: played(run) for run in self._runs}):
            yield Caveat("mixed protocols", f"{title_of(source)} after training on {self._where} plays {sides}.")

    def _tasks_of(self, cells: Iterable[tuple[str, str]], source: str) -> str:
        return listing(_played(self._cells[cell][0], source) if cell in self._cells else cell[1] for cell in cells)

    def _sides(self, values: dict[RunLog, str]) -> str:
        """Who has which value, or nothing if they agree."""
        sides = [f"{value} for {self._who(some)}" for value, some in split(values, values.__getitem__).items()]
        return "; ".join(sides) if len(sides) > 1 else ""

    def _who(self, some: Sequence[RunLog]) -> str:
        """Names whole groups where it can, and otherwise runs. A large majority needs no names."""
        partly = {self._names[run] for run in set(self._runs) - set(some)}
        named = [run.saved if self._names[run] in partly else self._names[run] for run in some]
        is_large_majority = len(set(named)) > MAX_LISTED and 2 * len(some) > len(self._runs)
        return f"{len(some):,} runs" if is_large_majority else listing(named)


def _matching(keys: set[str], patterns: Sequence[str]) -> set[str]:
    return {key for pattern in patterns for key in fnmatch.filter(keys, pattern)}


def _played(run: RunLog, source: str) -> str:
    score, trained_on, *_ = run.results[source]
    return run.task if score.task.id == trained_on.id else f"{score.task.id} (trained on {run.task})"


def _cut_episodes(runs: Sequence[RunLog], source: str) -> Iterator[Caveat]:
    def what(run: RunLog) -> str:
        result = run.results[source]
        if result.score.cut != 0:
            return f"{cut_in_words(result.score.cut)}, so the score is not one of whole episodes"
        return "the score is of whole episodes, but not all of the curve" if result.cut_evaluations else ""

    for text, some in split(runs, what).items():
        if text:
            where = f"{title_of(source)} of {listing(run.saved for run in some)}"
            yield Caveat(
                "cut episodes", f"{where}: {text}. {log_key(source, 'Evaluation.max_episode_steps')} sets the limit."
            )


def _short_runs(runs: Sequence[RunLog]) -> Iterator[Caveat]:
    if early := [run for run in runs if run.has_ended_early]:
        yield Caveat("ended early", listing(f"{run.saved} (step {run.reached:,})" for run in early) + ".")
    if short := [run for run in runs if run.reached < run.budget and not run.has_ended_early]:
        yield Caveat("unfinished", listing(f"{run.saved} ({run.reached / run.budget:.0%})" for run in short) + ".")


def _accepted_changes(run: RunLog) -> Iterator[Caveat]:
    for event in run.record.history:
        accepted = accepted_in(event)
        changes = [
            f"{short_key(key)} from {show(key, each['saved'])} to {show(key, each['current'])}"
            for each in accepted
            if (key := each["key"]) not in ("env.probe", REPLAY, WITNESS) and not key.startswith(UNSAVED)
        ]
        if accepted:
            is_of_env = any(each["key"].startswith("env.") for each in accepted)
            what = ", ".join(changes) or ("how its environment behaves" if is_of_env else "state that was not saved")
            yield Caveat("accepted changes", f"{run.saved} changed {what} at step {event['step']:,}.")


def _inexact_resumes(run: RunLog) -> Iterator[Caveat]:
    events = [event for event in run.record.history if "bits_may_differ_from_step" in event]
    causes = [each["key"] for event in events for each in event.get("differences", ()) if each["class"] == "numerics"]
    causes = [key for key in causes if not key.startswith("source.")]  # The version stands for those.
    causes += [REPLAY for event in events if "new_episodes_in_envs" in event]
    if events:
        where = f"from step {events[0]['step']:,}, for a change in {listing(causes)}"
        yield Caveat("inexact resumes", f"{run.saved} may differ from a run that never stopped {where}.")


def _changed_tasks(run: RunLog, shown: Sequence[str]) -> Iterator[Caveat]:
    for source, (score, _, _, earlier, _) in run.results.items():
        if source not in shown:
            continue
        where = f"{title_of(source)} of {run.saved}"
        if earlier:
            text = f"{where} played {listing(earlier)} before {score.task}. Only the last counts; --step goes back."
            yield Caveat("mixed protocols", text)
        if source != "train" and "eval" in run.results and score.step < run.results["eval"].score.step:
            yield Caveat("unequal budgets", f"{where} was last played at step {score.step:,}.")
