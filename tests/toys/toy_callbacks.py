"""A user's callbacks, good and bad."""

import json
import os
import random
import sys
from pathlib import Path

import numpy as np

import runner


class Notes(runner.Callback):
    def __init__(self, file="seen.jsonl"):
        self.file = Path(file).absolute()

    def on_start(self, run):
        self.on_line({"started": run.step, "id": run.id, "name": run.name, "seed": run.config["Run.seed"]})

    def on_line(self, line):
        with self.file.open("a") as file:
            return file.write(json.dumps(line) + "\n")

    def on_end(self, outcome):
        self.on_line({"ended": outcome})


def stop_at(line, step=250):
    return line["step"] >= step


def meddles(line):
    random.random(), np.random.seed(0), os.chdir("/")
    line.clear()


def fails(line):
    if line["kind"] == "train":
        sys.exit(3)
    raise KeyError("lost")


def takes_nothing():
    pass


class NeedsArguments(runner.Callback):
    def __init__(self, url):
        self.url = url
