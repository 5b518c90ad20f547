"""After a kill and a resume, the log and both of TensorBoard's loaders show one curve."""

import contextlib
import json
import re
import shutil
import subprocess
import sys
import time
import tracemalloc
import urllib.error
import urllib.request

import numpy as np
import pytest
from tensorboard.compat.proto.event_pb2 import Event

from runner.storage import metrics_log
from runner.storage.metrics_log import MetricsLog
from runner.storage.record import Bookkeeping
from runner.storage.saved_run import SavedRun
from tests.support import faults
from tests.support.harness import PATIENCE_SECONDS, TOYS, assert_twins, bind, latest, logged_step, metrics

TOY = ("--gin", TOYS / "toy.gin", "--base_dir", "run")


@contextlib.contextmanager
def tensorboard(run, load_fast):
    """Yields a function that waits until a tag's curve has the expected points."""
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", run, "--host", "127.0.0.1", "--port", "0"]
    command += ["--load_fast", load_fast, "--reload_interval", "1", "--samples_per_plugin", "scalars=100000"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(found[0] for line in server.stderr if (found := re.search(r"http://127\S+/", line)))

            def shows(tag, expected):
                deadline, shown = time.monotonic() + PATIENCE_SECONDS / 4, None
                while shown != expected and time.monotonic() < deadline:
                    time.sleep(0.2)
                    url = f"{address}data/plugin/scalars/scalars?run=.&tag={tag}"
                    with contextlib.suppress(urllib.error.HTTPError), urllib.request.urlopen(url) as reply:
                        shown = [(step, np.float32(value)) for _, step, value in json.load(reply)]
                assert shown == expected

            yield shows
        finally:
            # On SIGTERM it writes to the pipe that is closed next. Amid a request it swallows that error and lives on.
            server.kill()


def curve(run, kind, name):
    return [(line["step"], np.float32(line[name])) for line in metrics(run, kind) if name in line]


@pytest.mark.thorough
@pytest.mark.parametrize("load_fast", ["true", "false"])
def test_one_curve_in_a_tensorboard_that_was_watching(cli, load_fast):
    run = cli.cwd / "run"
    flags = (*TOY, *bind("Environment.count=4", "Evaluation.every=400"))
    cli(*flags, "--steps", 400)
    process = cli.start(*flags, "--steps", 10**9, "--checkpoint_every", "1h")
    process.until(lambda: logged_step(run) > 1500).kill()
    with tensorboard(run, load_fast) as shows:
        shows("eval/return", curve(run, "eval", "return"))
        steps = logged_step(run) + 400
        # Another learning rate, so that stale points cannot pass for new ones.
        cli(*flags, "--steps", steps, *bind("Toy.learning_rate=0.02"), "--accept", "Toy.learning_rate")
        for kind, name in (("episode", "return"), ("train", "loss"), ("eval", "return")):
            points = curve(run, kind, name)
            assert len({step for step, _ in points}) == len(points) > 3
            shows(f"{kind}/{name}", points)
        last = latest(run).record.step
        assert [line["step"] for line in metrics(run, "eval")] == [*range(400, last, 400), last]
        # After a clean end the files are cut in place.
        shutil.rmtree(latest(run).path)
        steps = latest(run).record.step + 4
        cli(*flags, "--steps", steps, *bind("Toy.learning_rate=0.1"), "--accept", "Toy.learning_rate")
        for kind, name in (("episode", "return"), ("eval", "return")):
            shows(f"{kind}/{name}", curve(run, kind, name))


def test_a_torn_last_line_is_dropped(cli, run, twin):
    with (run / "metrics.jsonl").open("ab") as log:
        log.write(b'{"step": 301, "ki\0\0\0')
    cli(*TOY)
    assert_twins(twin, run)


def test_a_short_log_is_a_notice(cli, run, twin):
    (run / "metrics.jsonl").unlink()
    (events,) = run.glob("events.*")
    curves = events.read_bytes()
    assert "the curves have a gap" in cli(*TOY).err
    assert next(run.glob("events-before-gap-*/*")).read_bytes() == curves
    assert metrics(run) == [line for line in metrics(twin) if line["step"] > 300]


def test_opening_a_long_log_takes_no_more_memory_than_a_short_one(tmp_path):
    peaks = []
    for count in (3000, 30_000):
        lines = (json.dumps({"step": step, "kind": "episode", "return": 1.5}) for step in range(count))
        (tmp_path / "metrics.jsonl").write_text("\n".join(lines) + "\n")
        with contextlib.closing(MetricsLog(tmp_path, count)) as log:
            tracemalloc.start()
            log.open(count, Bookkeeping())
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
            assert log.lines == count
    assert peaks[1] < 1.2 * peaks[0]


LINES, SAVED = 4000, 3900


def opened(run, step=SAVED):
    """As by a resume from that step, if there is a line for each step from 1."""
    log = MetricsLog(run, step)
    log.open(step, Bookkeeping())
    return log


def add_lines(log, first, last, value=0.5):
    for step in range(first, last + 1):
        log.add("episode", [(step, {"return": value})])
    log.sync()


def files_of(run):
    (events,) = run.glob("events.*")
    return run / "metrics.jsonl", events


def assert_whole(run, scratch, steps):
    """The log has these steps, and the event file is the one that follows from it."""
    assert [line["step"] for line in SavedRun(run).lines()] == list(steps)
    shutil.copy(run / "metrics.jsonl", scratch)
    opened(scratch, steps[-1]).close()
    assert [path.read_bytes() for path in files_of(run)] == [path.read_bytes() for path in files_of(scratch)]


@pytest.fixture
def long_log(tmp_path):
    """Its writer has gone beyond its last save, and has not closed it."""
    (tmp_path / "run").mkdir()
    with contextlib.closing(opened(tmp_path / "run", 0)) as log:
        add_lines(log, 1, LINES)
        yield log


@pytest.mark.parametrize("ending", ["closed", "copied", "presumed dead"])
def test_a_resume_parses_only_the_end_of_the_log(long_log, tmp_path, monkeypatch, ending):
    run, parsed = tmp_path / "run", []
    if ending != "presumed dead":
        long_log.close()
    if ending == "copied":
        run = shutil.copytree(run, tmp_path / "copy")
    inode = files_of(run)[0].stat().st_ino
    lines = SavedRun.lines
    monkeypatch.setattr(SavedRun, "lines", lambda *given: parsed.extend(lines(*given)) or parsed)
    with contextlib.closing(opened(run)) as log:
        monkeypatch.undo()
        add_lines(log, SAVED + 1, LINES + 50, 2.0)
    if ending == "presumed dead":
        add_lines(long_log, LINES + 1, LINES + 9)
        long_log.close()
    assert 0 < len(parsed) < LINES / 3
    assert (files_of(run)[0].stat().st_ino == inode) == (ending == "closed"), "Only then is nothing copied."
    opened(run, LINES + 20).close()
    assert_whole(run, tmp_path, range(1, LINES + 21))


@pytest.mark.parametrize("harm", [faults.flip_bit, faults.truncate, lambda path: path.unlink()])
@pytest.mark.parametrize("name", ["events.*", ".log-index"])
def test_what_is_derived_from_the_log_is_made_again(long_log, tmp_path, name, harm):
    long_log.close()
    harm(next((tmp_path / "run").glob(name)))
    opened(tmp_path / "run").close()
    assert_whole(tmp_path / "run", tmp_path, range(1, SAVED + 1))


@pytest.mark.parametrize(("step", "is_closed"), [(1, True), (SAVED - 1, False)])
def test_a_damaged_line_is_noticed(long_log, tmp_path, capsys, step, is_closed):
    if is_closed:
        long_log.close()
    with (tmp_path / "run" / "metrics.jsonl").open("r+b") as file:
        file.seek(file.read().index(b'{"step": %d,' % step))
        file.write(b"\0")
    long_log.close()
    opened(tmp_path / "run").close()
    assert f"has {SAVED - 1:,} of its {SAVED:,} lines" in capsys.readouterr().err
    assert_whole(tmp_path / "run", tmp_path, [each for each in range(1, SAVED + 1) if each != step])


def test_tensorboard_has_every_number_but_the_clock(tmp_path):
    with contextlib.closing(opened(tmp_path, 0)) as log:
        values = {"timeouts": 2.0, "time_to_goal": 3, "time_steps_per_second": 9.0, "task": "text"}
        (line,) = log.add("train", [(1, values)])
    event = Event.FromString(metrics_log._as_events([line], is_first=False)[12:-4])
    assert [each.tag for each in event.summary.value] == ["train/timeouts", "train/time_to_goal"]


def test_a_report_flags_a_return_that_is_not_finite(cli, run):
    with (run / "metrics.jsonl").open("a") as log:
        print(json.dumps({"step": 300, "kind": "episode", "return": None}), file=log)
    assert "1 value that no score includes" in cli("report", run, "--score", "train").out


def test_values_with_the_names_of_the_logs_own_get_a_prefix(cli):
    info = ["step", "final", "return", "cut_episodes", "hard/return", "time_left"]
    flags = bind("import namesakes", "Run.agent=@Namesake", f"Environment.log_info={info}", "Run.callbacks=[@stops]")
    flags += bind("Evaluation.every=50", "Evaluation.episodes=1", "hard/Evaluation.id='study_envs:Hard-v0'")
    cli(*TOY, "--env", "namesakes:Namesakes-v0", *flags)
    (train,), episode, evaluation = (metrics(cli.cwd / "run", kind) for kind in ("train", "episode", "eval"))
    learned = ["step", "kind", "time", "final", "time_steps_per_second", "agent.step"]
    assert train == {"step": 70, "kind": "train", "timeouts": 6} | {f"agent.{n}": i for i, n in enumerate(learned)}
    for line in (episode[0], evaluation[0]):
        assert [line[f"info.{name}"] for name in info[:-1]] == [100, 101, 102, 103, 104] and line["time_left"] == 105
        assert line["return"] <= 10 and not {"final", "cut_episodes"} & line.keys()
