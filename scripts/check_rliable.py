"""Compares the report's statistics and intervals with rliable's, and prints the values that the tests pin.

rliable is no dependency of the project, so install it apart:

    .venv/bin/pip install --target ../rliable rliable 'pandas<3'
    PYTHONPATH=../rliable scripts/python scripts/check_rliable.py
"""

import sys

import numpy as np

from runner.commands.report.summary import AGGREGATES, estimate, probability_of_improvement

SHAPES = ((5, 26), (3, 57), (10, 3), (7, 1))  # Seeds and games.
RLIABLE_RESAMPLES = 20_000
# Both intervals are drawn at random, so their ends agree only to within a share of the width. Over three seeds the
# median takes so few values that an end jumps by 3.5% from one draw to the next.
TOLERANCE = 0.04


def example_scores(seeds: int, games: int) -> np.ndarray:
    """Skewed, and far more different between games than between seeds, as Atari scores are."""
    rng = np.random.RandomState(0)
    return rng.lognormal(-0.5, 1, games) * rng.lognormal(0, 0.4, (seeds, games)) - 0.05


def rliable_estimates(scores: np.ndarray) -> np.ndarray:
    """For each of the aggregates, its value and the two ends of its interval."""
    from rliable import library, metrics

    statistics = [getattr(metrics, f"aggregate_{name}") for name in AGGREGATES]
    np.random.seed(0)  # It draws from the global generator.
    values, intervals = library.get_interval_estimates(
        {"": scores}, lambda each: np.array([statistic(each) for statistic in statistics]), reps=RLIABLE_RESAMPLES
    )
    return np.vstack([values[""], intervals[""]]).T


def improvement_agrees(scores: np.ndarray) -> bool:
    """Between these scores and a noisier, slightly better copy, rounded so that some tie."""
    from rliable import library, metrics

    pair = [each.round(1) for each in (scores * np.random.RandomState(1).lognormal(0.1, 0.4, scores.shape), scores)]
    np.random.seed(0)
    values, intervals = library.get_interval_estimates({"": pair}, metrics.probability_of_improvement, reps=2000)
    theirs = np.array([values[""], *intervals[""].ravel()])
    errors = np.abs(np.array(estimate(probability_of_improvement, [*pair[0].T, *pair[1].T])) - theirs)
    share = errors[1:].max() / (theirs[2] - theirs[1])
    print(f"{scores.shape} probability of improvement: value off by {errors[0]:.0e}, ends by {share:.1%}")
    return bool(errors[0] < 1e-12 and share < TOLERANCE)


def main() -> int:
    passed = True
    for shape in SHAPES:
        scores = example_scores(*shape)
        for (name, statistic), theirs in zip(AGGREGATES.items(), rliable_estimates(scores), strict=True):
            errors = np.abs(np.array(estimate(statistic, list(scores.T))) - theirs)
            share = errors[1:].max() / max(theirs[2] - theirs[1], 1e-12)
            passed &= errors[0] < 1e-12 and share < TOLERANCE
            print(
                f"{shape} {name}: rliable {theirs.round(6).tolist()}; value off by {errors[0]:.0e}, ends by {share:.1%}"
            )
    passed &= improvement_agrees(example_scores(10, 3))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
