"""Tunes DQN on CartPole with Optuna. Kill it at any time: the same command goes on with the trial that was in flight.

python examples/tune.py --base_dir runs/tuning
"""

import argparse
import time
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import TrialState

import runner


def bindings_for(trial: optuna.Trial) -> dict[str, Any]:
    """A trial that is resumed gets the values that it had."""
    return {
        "Adam.learning_rate": trial.suggest_float("learning_rate", 1e-5, 1e-2, log=True),
        "DQN.n_step": trial.suggest_int("n_step", 1, 5),
        "DQN.double": trial.suggest_categorical("double", [False, True]),
    }


class Pruning(runner.Callback):
    """Reports each evaluation to Optuna, and ends the run if the trial falls behind the others."""

    def __init__(self, trial: optuna.Trial) -> None:
        self.trial = trial

    def on_start(self, run: runner.RunInfo) -> None:
        for line in runner.read_metrics(run.path, "eval"):  # The last of them may have come after a kill.
            self.on_line(line)

    def on_line(self, line: dict[str, Any]) -> bool:
        if line["kind"] != "eval" or line.get("final"):
            return False
        if line["step"] not in self.trial.study.trials[self.trial.number].intermediate_values:
            self.trial.report(line["return"], line["step"])
        return self.trial.should_prune()


def next_trial(study: optuna.Study, storage: optuna.storages.BaseStorage) -> optuna.Trial:
    for unfinished in study.get_trials(states=[TrialState.RUNNING]):
        study_id = storage.get_study_id_from_name(study.study_name)
        return optuna.Trial(study, storage.get_trial_id_from_study_id_trial_number(study_id, unfinished.number))
    return study.ask()


def run_trial(study: optuna.Study, trial: optuna.Trial, flags: argparse.Namespace) -> None:
    # One seed for the whole study would draw the first trials' values again after each restart.
    study.sampler = optuna.samplers.TPESampler(seed=trial.number)
    bindings = bindings_for(trial) | {"Evaluation.every": flags.steps // 5}
    folder = flags.base_dir / f"trial-{trial.number}"
    try:
        runner.train(flags.gin, gin_bindings=bindings, callbacks=[Pruning(trial)], base_dir=folder, steps=flags.steps)
    except runner.BusyError:  # The process of a killed study is still saving.
        time.sleep(1)
    except runner.DivergedError:
        study.tell(trial, state=TrialState.FAIL)
    else:
        last = runner.read_metrics(folder, "eval")[-1]
        if last["step"] < flags.steps:
            study.tell(trial, state=TrialState.PRUNED)
        else:
            study.tell(trial, last["return"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base_dir", type=Path, default=Path("runs/tuning"))
    parser.add_argument("--gin", default="configs/classic/dqn.gin")
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--steps", type=int, default=25_000)
    flags = parser.parse_args()

    flags.base_dir.mkdir(parents=True, exist_ok=True)
    storage = optuna.storages.RDBStorage(f"sqlite:///{flags.base_dir}/study.db")
    pruner = optuna.pruners.MedianPruner(n_startup_trials=2)
    study = optuna.create_study(
        storage=storage, study_name="tuning", direction="maximize", pruner=pruner, load_if_exists=True
    )
    while sum(trial.state.is_finished() for trial in study.trials) < flags.trials:
        run_trial(study, next_trial(study, storage), flags)
    print(f"The best return is {study.best_value:g}, in trial {study.best_trial.number}, with {study.best_params}.")


if __name__ == "__main__":
    main()
