"""Times whole runs with and without each shortcut: acting in NumPy, calling below TensorFlow's API, DQN's pipeline.

Run it on a machine that does nothing else.
"""

import statistics

from scripts.support.bench_speed import WORKS, Ours, Work, our_speed

RUNS = 5
ACTING, CALLS, PIPELINE = "acting in NumPy", "the direct call", "the pipeline"
PLAIN_WAYS = {
    ACTING: "import scripts.support.plain_acting",
    CALLS: "import scripts.support.plain_calls",
    PIPELINE: "DQN.pipelined=False",
}
CASES = [
    (WORKS["cartpole"].ours[0], WORKS["cartpole"], (ACTING, CALLS, PIPELINE)),
    (Ours("CartPole ACKTR", "classic/acktr", ()), Work("CartPole", (), (), 6400, 25_600), (CALLS,)),
    (WORKS["Pong"].ours[0], WORKS["Pong"], (ACTING, CALLS, PIPELINE)),
]


def main() -> None:
    for ours, work, shortcuts in CASES:
        ways = [[], *([PLAIN_WAYS[name]] for name in shortcuts)]
        # In turns, so that a machine whose speed drifts treats them alike.
        speeds = [[our_speed(ours, work, bindings) for bindings in ways] for _ in range(RUNS)]
        shipped, *without = map(statistics.median, zip(*speeds, strict=True))
        for name, speed in zip(shortcuts, without, strict=True):
            print(f"{ours.name}: {shipped:,.0f} steps/s, and {speed:,.0f} without {name}: {shipped / speed - 1:+.0%}")


if __name__ == "__main__":
    main()
