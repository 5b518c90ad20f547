"""Whatever has changed in plain Python objects comes back, in place."""

import array
import collections
import dataclasses
import datetime
import enum
import fractions
import functools
import io
import itertools
import json
import logging
import pathlib
import queue
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest

from runner import Blob
from runner.walk.changes import changes
from runner.walk.checksums import PIECE_BYTES
from runner.walk.held import differing, held_by
from runner.walk.putting_back import put_back
from tests.support.walking import assert_goes_on_alike, built, resumed, through_the_disk

POOL = ThreadPoolExecutor(1)
Transition = collections.namedtuple("Transition", "state reward")


class Phase(enum.Enum):
    EARLY, LATE = 1, 2


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: object


class Node:
    def __init__(self, parent):
        self.parent, self.depth = parent, parent.depth + 1 if parent else 0

    def deeper(self):
        return self.depth + 1


def counter():
    count = 0

    def count_up():
        nonlocal count
        count += 1
        return count

    return count_up


def replace(root, value):
    old, root.x = root.x, value
    return old


def draw_and_spawn(root):
    return root.x.random(), root.x.spawn(1)[0].random()


def write_through_a_new_view(root):
    root.row[0] += 1
    root.row = root.x[int(root.x.sum()) % 2]
    return root.x.tolist()


def make_table():
    return collections.defaultdict(lambda: collections.defaultdict(lambda: 0.5))


def visit_table(root):
    root.x[len(root.x) % 2, "a"][root.rng.randrange(3)] += 1
    return {key: dict(row) for key, row in root.x.items()}


def bump(container, key):
    container[key] += 1
    return container[key]


def rotate(root):
    root.x[len(root.x) + root.rng.randrange(99)] = root.x.pop(next(iter(root.x)))
    return list(root.x)


def lazily(make, use):
    def step(root):
        root.x = make() if root.x is None else root.x
        return use(root.x)

    return None, step


VALUES = [
    *(
        np.float32(1.5),
        np.str_("a"),
        np.datetime64("2020-01-01"),
        b"\xff",
        1 + 2j,
        2**100,
        -0.0,
        float("nan"),
        "\ud800",
    ),
    *(Phase.LATE, range(3), slice(1, None), fractions.Fraction(1, 3), pathlib.Path("a"), datetime.date(2020, 1, 2)),
    *(frozenset([1]), {1, 2}, (1, [2]), Transition(np.ones(2), 1), Frozen([1]), np.dtype("int8"), Node, int),
    *(np.array(["a", "bc"]), np.zeros(2, [("a", "i4"), ("b", "f8", 2)]), np.array([None, [1]], object), np.zeros(0)),
    *(collections.OrderedDict(b=1, a=2), collections.Counter("aab"), {(1, Phase.EARLY): b"", None: 1}, bytearray(b"a")),
]
KINDS = {
    "a deque of named tuples": (
        collections.deque(maxlen=3),
        lambda root: root.x.append(Transition(np.full(2, root.rng.random()), 1.0)) or list(root.x),
    ),
    "a closure": (counter, lambda root: root.x()),
    "a new closure": lazily(counter, lambda count_up: count_up()),
    "a table of tables": (make_table, visit_table),
    "a generator that spawns": (lambda: np.random.default_rng(0), draw_and_spawn),
    "a new generator": lazily(lambda: np.random.default_rng(0), lambda rng: rng.random()),
    "a legacy generator": (lambda: np.random.RandomState(0), lambda root: root.x.normal()),
    "a new legacy generator": lazily(lambda: np.random.RandomState(0), lambda rng: rng.normal()),
    "a generator's method": (lambda: np.random.default_rng(0).random, lambda root: root.x()),
    "a partial": (lambda: functools.partial(bump, [0], key=0), lambda root: root.x()),
    "a new partial": lazily(lambda: functools.partial(bump, [0], key=0), lambda call: call()),
    "a space": (lambda: gymnasium.spaces.Box(0, 1, (1,), seed=0), lambda root: root.x.sample()),
    "a view": (lambda: np.zeros((2, 2)), write_through_a_new_view),
    "a masked array": (lambda: np.ma.zeros(2), lambda root: bump(root.x, 0)),
    "a transposed array": (lambda: np.zeros((3, 2), order="F"), lambda root: bump(root.x, (2, 0))),
    "a new transposed array": lazily(lambda: np.zeros((3, 2), order="F"), lambda x: (bump(x, (2, 0)), x.strides)),
    "a long chain": (lambda: Node(None), lambda root: [replace(root, Node(root.x)).depth for _ in range(900)][-1]),
    "a new method": (lambda: Node(None).deeper, lambda root: replace(root, Node(root.x.__self__).deeper)()),
    "keys that come and go": (lambda: dict.fromkeys("abc", 0), rotate),
    "a set": (set, lambda root: root.x.add(len(root.x)) or sorted(root.x)),
    "a job": (None, lambda root: (replace(root, POOL.submit(abs, root.rng.random())) or POOL.submit(int)).result()),
    "a queue": (queue.Queue, lambda root: root.x.put(1) or root.x.qsize()),
    "a typed array": (lambda: array.array("d", [0]), lambda root: bump(root.x, 0)),
    "a file being read": (lambda: io.BufferedReader(io.BytesIO(bytes(range(99)))), lambda root: root.x.read(1)),
    "an attribute that goes": (0, lambda root: vars(root).pop("x", "gone")),
}


@pytest.mark.parametrize("name", KINDS)
def test_it_goes_on_as_the_original_does(name):
    first, step = KINDS[name]

    def build():
        x = first() if callable(first) else first.copy() if isinstance(first, collections.deque) else first
        return SimpleNamespace(x=x, rng=random.Random(0), row=np.zeros(1), code=[counter, bump])

    assert_goes_on_alike(build, step)


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_new_value_keeps_its_type(value):
    _, new, losses = resumed(lambda: SimpleNamespace(x=None), lambda root: replace(root, value))
    assert not losses.lost and type(new.x) is type(value) and repr(new.x) == repr(value)


def test_objects_are_restored_in_place_and_stay_shared():
    def build():
        shared = np.zeros(2)
        return SimpleNamespace(one=shared, other=shared, first=shared, cycle=None)

    def step(root):
        root.one += 1
        root.cycle = [root.one, root]
        root.cycle.append(root.cycle)

    _, new, _ = resumed(build, step, load=lambda root: setattr(root, "one", np.full(2, 5.0)))
    assert new.one is new.other is new.first is new.cycle[0] and new.one.tolist() == [5, 5]
    assert new.cycle[1] is new and new.cycle[2] is new.cycle


def test_only_the_changed_pieces_of_a_large_array_are_saved_and_no_constant():
    root, baseline = built(lambda: SimpleNamespace(memory=np.zeros(5 * PIECE_BYTES, np.uint8), data=np.ones(10**6)))
    assert changes(baseline) == {}
    root.memory[-PIECE_BYTES:] = np.random.default_rng(0).integers(256, size=PIECE_BYTES)
    (blob,) = changes(baseline)["bytes"]
    assert blob.arrays["bytes"].nbytes == pytest.approx(PIECE_BYTES, rel=0.01)
    assert changes(baseline)["bytes"][0] is blob
    assert changes(baseline, {"given": root.memory})["bytes"] == []


def counting():
    yield from itertools.count()


@pytest.mark.parametrize("make", [counting, itertools.count, lambda: iter(range(99)), lambda: itertools.cycle("ab")])
@pytest.mark.parametrize("is_built", [True, False])
def test_an_iterator_is_lost_once_by_its_shortest_name(make, is_built):
    def build():
        inner = SimpleNamespace(source=make() if is_built else None)
        return SimpleNamespace(far=SimpleNamespace(away=inner), inner=inner)

    def step(root):
        root.inner.source = root.inner.source or make()
        next(root.inner.source)

    assert list(resumed(build, step)[2].lost) == ["inner.source"]
    assert not resumed(build, step, load=lambda root: setattr(root.inner, "source", make()))[2].lost

    for name in ("inner.source", "unsaved.inner.source", "inner"):
        declaring = type("Declaring", (SimpleNamespace,), {"unsaved_attributes": (name,)})
        assert not resumed(lambda: declaring(**vars(build())), step)[2].lost  # noqa: B023


def test_handles_and_services_are_no_state(tmp_path):
    def build():
        return SimpleNamespace(log=logging.getLogger("walk"), lock=threading.Lock(), file=None, stateless=endless())

    def endless():
        while True:
            yield 1

    def step(root):
        root.log.debug("%d", next(root.stateless))
        with root.lock, (tmp_path / "log").open("a") as root.file:
            root.file.write("a")

    _, new, losses = resumed(build, step)
    assert not losses.lost and list(losses.suspects) == ["file"] and new.file is None


def test_plain_data_that_lies_beside_a_handle_is_not_dropped_in_silence():
    losses = resumed(lambda: SimpleNamespace(x=None), lambda root: replace(root, {"n": 1, "lock": threading.Lock()}))[2]
    assert list(losses.lost) == ["x"]


def test_an_edited_number_takes_effect_unless_training_has_changed_it():
    def build(rate=0.1, epsilon=1.0, size=2):
        return SimpleNamespace(groups=[{"rate": rate, "steps": 0}], epsilon=epsilon, table={"q": np.zeros(size)})

    def step(root):
        root.groups[0]["steps"] += 1
        root.epsilon /= 2
        root.table["q"] += 1

    def load(root):
        root.groups = [{"rate": 0.1, "steps": 5}]

    _, new, losses = resumed(build, step, build_again=lambda: build(0.5, 0.9, 3), load=load)
    assert new.groups == [{"rate": 0.5, "steps": 5}] and losses.overwritten == ["epsilon"]
    assert losses.lost == {"table": "cannot be put back: table['q'] was float64[2], and is float64[3]"}


@pytest.mark.parametrize(
    "nodes",
    [
        [["called", [1], ["true"]], ["class", "subprocess", "Popen"]],
        [["object", [1], None, {}, []], ["class", "subprocess", "Popen"]],
        [["class", "os", "system"]],
        [["class", "this", "Anything"]],
        [["array", "|O", [1], None, []]],
    ],
)
def test_a_strangers_table_calls_and_imports_nothing(nodes):
    root, baseline = built(lambda: SimpleNamespace(x=None))
    patch = {"path": [["root", ""]], "layout": "", "attributes": [["x", [0], None]]}
    table = json.dumps({"nodes": nodes, "patches": [patch], "unsaved": [], "modules": ["this"]})
    losses = put_back(baseline, {"table": table}, {}, lambda: None)
    assert list(losses.lost) == ["x"] and root.x is None


def test_held_numbers_show_other_data_but_not_paths_job_ids_or_rounding(monkeypatch):
    import pandas

    def held(price=1.0, word="a", job=77001):
        monkeypatch.setenv("SLURM_JOB_ID", str(job))
        data = {"rows": [(1, price)] * 200, "table": pandas.DataFrame({"p": [price]}), "words": [word], "one": price}
        return held_by(built(lambda: SimpleNamespace(**data, job=job, host=f"node{job}", files=[f"/{job}/a"]))[1])

    assert differing(held(), held(job=77002)) == []
    assert set(differing(held(), held(2.0), may_round=True)) == {"rows", "table", "one"}
    assert differing(held(), held(word="b")) == ["words"]
    assert differing(held(), held(1 + 1e-9)) != [] == differing(held(), held(1 + 1e-9), may_round=True)


def test_a_figure_and_a_file_of_a_library_are_left_as_they_were_built(tmp_path):
    import h5py
    from matplotlib.figure import Figure

    def build():
        file = h5py.File(tmp_path / f"{len(list(tmp_path.iterdir()))}.h5", "w")
        return SimpleNamespace(axes=Figure().subplots(), file=file, rows=file.create_dataset("a", (9,), float), n=0)

    def step(root):
        root.n += 1
        root.rows[root.n] = 1
        root.axes.clear()
        root.axes.plot([0, root.n])

    _, new, losses = resumed(build, step, 2)
    assert not losses.lost and "axes" in losses.suspects and new.n == 2 and not new.axes.lines
    assert not differing(*(held_by(built(build)[1]) for _ in range(2)))


def test_a_figure_that_was_drawn_can_be_drawn_after_a_resume():
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    def build():
        return SimpleNamespace(canvas=FigureCanvasAgg(Figure()))

    _, new, losses = resumed(build, lambda root: root.canvas.draw(), 1)
    new.canvas.draw()
    assert not losses.lost and new.canvas.buffer_rgba()


def test_a_text_counts_if_the_code_names_it():
    class Settings:
        def __init__(self, mode, host):
            self.mode, self.host = mode, host

        def rate(self):
            return 1 if self.mode == "linear" else 2

    def held(*values):
        return held_by(built(lambda: Settings(*values))[1])

    assert differing(held("linear", "node1"), held("other", "node2")) == ["mode"]


def test_what_get_state_gives_is_not_saved_again_and_keeps_its_identities():
    def build():
        return SimpleNamespace(weights=np.zeros(2), episodes=[])

    old, baseline = built(build)
    twice, numbers = [1], np.arange(4)
    old.blob = Blob({"z": np.ones(10**5), "a": np.ones(1)})
    old.episodes += [{"seen": np.full(3, index), 1: [np.int16(index)], "1": [0.5]} for index in range(500)]
    old.episodes += [[twice], [twice], [old.weights], [numbers[1:]], [numbers], [old.blob], {np.int8(1): 2}]
    old.latest = old.episodes[499][1]
    given = {(0, "key"): old.episodes}
    found = changes(baseline, given)
    assert len(found["table"]) < 30 * len(old.episodes) + 2000 and sum(map(len, found["bytes"])) < 100
    new, baseline = built(build)
    assert not put_back(baseline, *through_the_disk([found, given]), lambda: None).lost
    assert repr(new.episodes[:-2]) == repr(old.episodes[:-2]) and new.latest is new.episodes[499][1]
    *_, (one,), (other,), (weights,), (view,), (base,), (blob,), keys = new.episodes
    assert one is other and weights is new.weights and view.base is base and blob is new.blob
    assert list(blob.arrays) == ["z", "a"] and type(next(iter(keys))) is np.int8
