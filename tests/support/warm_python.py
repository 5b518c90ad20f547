"""Stands in for `python -m MODULE`, without the seconds that importing TensorFlow takes.

Run as a script, it has `serve` fork a process with its arguments, environment, folder, files and affinity. It passes
signals on to that process and ends as that does. This module must not import the project, which may be a frozen copy.
"""

import gc
import json
import os
import runpy
import signal
import site
import socket
import sys
import threading

_PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)


def serve(address):
    # The harness's server has loaded the project, and has registered its classes with gin.
    for name in [name for name in sys.modules if name.partition(".")[0] in ("runner", "gin")]:
        del sys.modules[name]
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.create_server(address, family=socket.AF_UNIX, backlog=64) as server:
        while True:
            connection, _ = server.accept()
            if os.fork() == 0:
                server.close()
                return _attend(connection)
            connection.close()


def _attend(connection):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, descriptors, _, _ = socket.recv_fds(connection, 1, 3)
    request = json.loads(connection.makefile().readline())
    if (pid := os.fork()) == 0:
        connection.close()
        return _become(descriptors, *request)
    connection.sendall(b"%d\n" % pid)
    threading.Thread(target=lambda: connection.recv(1) or os.kill(pid, signal.SIGKILL), daemon=True).start()
    try:
        connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def _become(descriptors, arguments, env, cwd, cores):
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    if cores:
        os.sched_setaffinity(0, cores)
    first = [cwd] * (not env.get("PYTHONSAFEPATH")) + env.get("PYTHONPATH", "").split(os.pathsep)
    installed = [each for each in sys.path if each.startswith((sys.base_prefix, *site.getsitepackages()))]
    sys.path[:] = [*map(os.path.abspath, filter(None, first)), *installed]
    assert arguments[0] == "-m" and "runner" not in sys.modules
    sys.argv = arguments[1:]
    runpy.run_module(arguments[1], run_name="__main__")


def _main(address, *arguments):
    signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b"!"], [0, 1, 2])
        cores = list(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
        connection.sendall(json.dumps([arguments, dict(os.environ), os.getcwd(), cores]).encode() + b"\n")
        replies = connection.makefile()
        pid = int(replies.readline())
        for number in _PASSED_ON:
            signal.signal(number, lambda number, _: os.kill(pid, number))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _PASSED_ON)
        status = int(replies.readline())
        for number in _PASSED_ON:
            signal.signal(number, signal.SIG_IGN)
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)


if __name__ == "__main__":
    _main(*sys.argv[1:])
