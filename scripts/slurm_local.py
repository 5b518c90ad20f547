"""Starts or stops a real Slurm of one node, which listens on loopback only and lives in a scratch folder.

    eval "$(scripts/python scripts/slurm_local.py start /tmp/slurm)"    # Sets SLURM_CONF.
    scripts/python scripts/slurm_local.py stop /tmp/slurm

It needs Debian's slurmctld, slurmd, slurm-client and munge, and touches no Slurm that the machine already has.
"""

import argparse
import contextlib
import getpass
import ipaddress
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

DAEMONS = ("munged", "slurmctld", "slurmd")
PATH = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin"])
PATIENCE_SECONDS = 90

# The CPUs are overstated so that jobs run side by side. The GPU is only a name that jobs can ask for, and so is the
# token, for which one job can preempt another.
CONFIG = """\
ClusterName=scratch
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
MinJobAge=3600
GresTypes=gpu,token
NodeName={host} NodeAddr=127.0.0.1 CPUs=64 RealMemory=256000 Gres=gpu:1,token:1
PartitionName=main Nodes=ALL Default=YES PriorityTier=2 PreemptMode=OFF
PartitionName=preemptible Nodes=ALL PriorityTier=1
"""


def obstacle() -> str | None:
    """Why Slurm cannot run here, if it cannot."""
    if missing := [name for name in (*DAEMONS, "sbatch") if not shutil.which(name, path=PATH)]:
        return f"{', '.join(missing)} not found: apt-get install slurmctld slurmd slurm-client munge"
    if os.geteuid() != 0:
        return "slurmd needs root"
    # Slurm listens on the address of the host's name.
    with contextlib.suppress(OSError):
        if ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback:
            return None
    return f"the host name {socket.gethostname()} does not resolve to a loopback address"


def start(folder: Path) -> None:
    if reason := obstacle():
        sys.exit(f"Cannot start Slurm: {reason}.")
    if shlex.quote(str(folder)) != str(folder) or (folder.exists() and any(folder.iterdir())):
        sys.exit(f"Cannot start Slurm in {folder}: choose a new or empty folder with a plain name.")
    for name in ("state", "spool"):
        (folder / name).mkdir(parents=True)
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        ports = [each.getsockname()[1] for each in (one, other)]
    host = socket.gethostname().partition(".")[0]
    (folder / "slurm.conf").write_text(CONFIG.format(host=host, ports=ports, user=getpass.getuser(), folder=folder))
    (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=token Count=1\n")

    files = {"socket": "munge.socket", "key-file": "munge.key", "seed-file": "munge.seed"}
    files |= {"pid-file": "munged.pid", "log-file": "munged.log"}
    commands = [["munged", "--force", *(f"--{flag}={folder / name}" for flag, name in files.items())]]
    commands += [["slurmctld"], ["slurmd"]]
    is_up = all(call(folder, *command).returncode == 0 for command in commands)
    if not (is_up and wait_for(lambda: call(folder, "sinfo", "--noheader", "--format=%t").stdout.strip() == "idle")):
        stop(folder)
        sys.exit(f"Slurm did not come up. See the logs in {folder}.")
    print(f"export SLURM_CONF={folder / 'slurm.conf'}")


def stop(folder: Path) -> None:
    if not (folder / "slurm.conf").exists():
        sys.exit(f"No Slurm was started in {folder}.")
    if running(folder, "slurmctld") and running(folder, "slurmd"):
        call(folder, "scancel", "--me")
        wait_for(lambda: not call(folder, "squeue", "--noheader").stdout)
    for daemon in reversed(DAEMONS):
        end(folder, daemon)


def end(folder: Path, daemon: str) -> None:
    if pid := running(folder, daemon):
        os.kill(pid, signal.SIGTERM)
        if not wait_for(lambda: not running(folder, daemon)):
            os.kill(pid, signal.SIGKILL)


def running(folder: Path, daemon: str) -> int | None:
    """The daemon's process id. An old id may be another process's by now, so its environment must name the folder."""
    with contextlib.suppress(OSError, ValueError):
        pid = int((folder / f"{daemon}.pid").read_text())
        if os.fsencode(f"SLURM_CONF={folder / 'slurm.conf'}\0") in Path(f"/proc/{pid}/environ").read_bytes():
            return pid
    return None


def call(folder: Path, *command: str) -> subprocess.CompletedProcess[str]:
    env = {"PATH": PATH, "SLURM_CONF": str(folder / "slurm.conf")}
    with (folder / "commands.log").open("a") as log:
        # A daemon must not hold a pipe of ours open.
        out = log if command[0] in DAEMONS else subprocess.PIPE
        return subprocess.run(command, env=env, cwd=folder, stdin=subprocess.DEVNULL, stdout=out, stderr=log, text=True)


def wait_for(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=("start", "stop"))
    parser.add_argument("folder", type=Path)
    flags = parser.parse_args()
    (start if flags.action == "start" else stop)(flags.folder.resolve())


if __name__ == "__main__":
    main()
