"""Runs a script that owns its loop: without the runner, and with it, stopped at exact steps."""

import functools
import os
import re
import signal

from tests.support.harness import TOYS, latest


def _signal_at(step, number):
    from runner.adapters.loop import OwnLoop

    real = OwnLoop.after_a_step

    def after_a_step(loop, *arguments):
        before = loop.step
        real(loop, *arguments)
        if before < step <= loop.step:
            if number == signal.SIGKILL:
                loop._writer.wait()  # So that it is known which save was the last.
            os.kill(os.getpid(), number)

    OwnLoop.after_a_step = after_a_step


def signal_at(step, number=signal.SIGKILL):
    return functools.partial(_signal_at, step, number)


def kill(cli, step, *command):
    return cli(*command, inject=signal_at(step), expect=-signal.SIGKILL)


def copy(cli, name, **replacements):
    """`replacements` are the code for the comments of those names."""
    text = (TOYS / name).read_text()
    for place, code in replacements.items():
        text = re.sub(rf"( *)# {place.upper()}", lambda found, code=code: re.sub("(?m)^", found[1], code), text)
    (cli.cwd / name).write_text(text)
    return name


def without_the_runner(cli, name):
    text = re.sub(r".*runner\.(record|log)\(.*\n|import runner\n", "", (cli.cwd / name).read_text())
    text = re.sub(r"runner\.resumable\((.*), globals\(\).*\):", r"\1:", text)
    assert "runner." not in text
    (cli.cwd / "plain.py").write_text(text)
    return "plain.py"


def weights(result):
    (line,) = re.findall(r"^weights .*", result.out, re.MULTILINE)
    return line


def proofs(run):
    return [event["witness"]["outcome"] for event in latest(run).record.history if event["event"] == "resume"]
