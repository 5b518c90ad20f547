"""Groups of environments in this process, and random play in them."""

from runner import ContinuousActions
from runner.envs.group import EnvGroup
from runner.envs.lookup import find_family
from runner.envs.settings import Environment


def group(env_id, count=1, seed=0, reseed_after_steps=None, **options):
    environment = Environment(env_id, count, reseed_after_steps=reseed_after_steps, **options)
    envs = EnvGroup(find_family(environment), count, seed)
    envs.start()
    return envs


def play(envs, steps, rng):
    """Yields the closing rows, waiting rows and finished episodes of each random step."""
    actions = envs.spec.actions
    for _ in range(steps):
        if isinstance(actions, ContinuousActions):
            closing, episodes = envs.step(rng.normal(size=(envs.spec.envs, *actions.shape)))
        else:
            closing, episodes = envs.step(rng.integers(actions.count, size=envs.spec.envs))
        yield closing, envs.waiting(), episodes.by_copy() if episodes else {}


def finished(envs, actions, steps):
    """The episodes that end in so many steps with these actions."""
    return [each for _ in range(steps) if (ended := envs.step(actions)[1]) for each in ended.by_copy().values()]
