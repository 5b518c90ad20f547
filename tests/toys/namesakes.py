"""An agent and an environment whose values have the names of the log's own."""

import gin
import gymnasium
import study_envs
import toy_agent

LEARNED = ["step", "kind", "time", "final", "time_steps_per_second", "agent.step", "timeouts"]
INFO = ["step", "final", "return", "cut_episodes", "hard/return", "time_left"]


@gin.configurable
class Namesake(toy_agent.Toy):
    def learn(self):
        return {name: number for number, name in enumerate(LEARNED)}


class Namesakes(study_envs.Levels):
    def step(self, action):
        return *super().step(action)[:4], {name: 100 + number for number, name in enumerate(INFO)}


def stops(line):
    return line["kind"] == "train"


gin.register(stops)
gymnasium.register("Namesakes-v0", Namesakes)
