"""A worker process: builds one environment from the run's config, and steps it on request."""

import contextlib
import os
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any

from runner.system import stopping

_TRAITS = (
    "spec",
    "restore_points",
    "shapes_rewards",
    "hooks",
    "draws_when_built",
    "reader",
    "is_batch",
    "resets_to_try",
)


def _start_guard(lifeline: int, connection: int) -> None:
    """Forks a process that kills the worker, and whatever it started, once the runner is gone.

    A thread could not do that for an environment that hangs in native code.
    """
    if os.fork() == 0:
        os.close(connection)
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)
    os.close(lifeline)
    os.set_inheritable(connection, False)


def _serve(connection: Connection) -> None:
    # Imported after the fork, which keeps the guard small.
    from runner.backends import lookup
    from runner.backends.lookup import prepare
    from runner.config import binding, registry
    from runner.envs.lookup import find_seeded, import_seeded
    from runner.interface import seeds
    from runner.system import spared_files
    from runner.system.audit import AUDIT
    from runner.system.errors import BadReturnError, UsageError, missing_module, needs_package
    from runner.system.project import own_packages
    from runner.walk.modules import MODULES

    AUDIT.start()
    MODULES.watch()
    simulator: Any = None
    start = contextlib.ExitStack()
    start.enter_context(spared_files.until_kept())
    with contextlib.suppress(EOFError, OSError):
        while True:
            request, *arguments = connection.recv()
            try:
                if request == "build":
                    config, held_out, options, choices, setup, generators = arguments
                    startup = prepare(setup) if setup else None
                    binding.bind_known(config)
                    # The shipped agents define no environment, and would bring TensorFlow with them.
                    import_seeded(config, skip=own_packages())
                    binding.bind_known(config)
                    for module in generators:  # The agent's framework has one of which each environment has a state.
                        seeds.include(lookup.of_module(module).global_generators())
                    family = find_seeded(held_out=held_out)
                    if startup:  # Or all workers would draw the same from a framework that is not the agent's.
                        startup.reseed(options.seed)
                    family.enumerates_actions, family.uses_hooks, family.seeds_every_reset = choices
                    if not options.records:  # From here on, it spares the files by itself.
                        start.close()
                    simulator = family.make(options)
                    traits = {name: getattr(simulator, name) for name in _TRAITS}
                    calls = [(scope, configurable.name) for scope, configurable in registry.called()]
                    reply: Any = ("done", (traits, family.facts, family.modules, calls))
                elif request == "step":
                    simulator.send(*arguments)
                    reply = ("done", simulator.receive())
                else:
                    reply = ("done", getattr(simulator, request)(*arguments))
            except UsageError as error:
                reply = ("bad return" if isinstance(error, BadReturnError) else "bad input", error.message)
            except Exception as error:
                if missing := missing_module(error):
                    reply = ("bad input", needs_package("The environment", missing).message)
                else:
                    reply = ("exception", traceback.format_exc())
            if request in ("build", "held", "statistics"):  # Each save asks for the last.
                AUDIT.note_open_files()
            connection.send((*reply, AUDIT.take_accesses()))
    with start:
        if simulator is not None:
            simulator.close()


if __name__ == "__main__":
    # Schedulers signal every process of a job, but the runner needs its workers until it has saved.
    stopping.ignore_signals()
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    descriptor, lifeline = map(int, sys.argv[1:])
    _start_guard(lifeline, descriptor)
    _serve(Connection(descriptor))
