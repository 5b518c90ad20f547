"""Configs as people save them."""

import pytest

from runner import UsageError
from runner.config.reading import file_text, read_config
from tests.support.harness import PROJECT, TOYS, assert_twins, bind

CLEAN = "# Réglages\nimport agents\nRun.steps = 5\nTorso.hidden = (\n  1,\n  2,\n)\n"


def values(*files):
    return {key: binding.value for key, binding in read_config([str(file) for file in files]).bindings.items()}


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", " \t\n\n").rstrip().encode(),
    ],
)
def test_encodings_and_line_ends(tmp_path, saved):
    (tmp_path / "a.gin").write_bytes(saved)
    assert values(tmp_path / "a.gin") == {"Run.steps": 5, "Torso.hidden": (1, 2)}


def test_a_messy_config_gives_the_same_run_and_resumes_a_clean_one(cli, run, twin):
    lines = (TOYS / "toy.gin").read_text().replace("600", "6e2").replace("400", "%SIZE").splitlines()
    folder = cli.cwd / "my configs" / "café"
    folder.mkdir(parents=True)
    (folder / "base file.gin").write_bytes("\r\n".join(["# déjà vu", *reversed(lines)]).encode("utf-8-sig"))
    main = "include 'café/base file.gin'\r\nSIZE = 400\r\ntoy_agent.Toy.learning_rate = 5e-2  # The default."
    (folder.parent / "main.gin").write_bytes(main.encode("utf-8-sig"))
    for base_dir in (cli.cwd / "a new $run", run):
        cli("--gin_files", "my configs/main.gin", "--base_dir", base_dir)
        assert_twins(twin, base_dir)


def test_an_include_cycle_is_named(tmp_path):
    (tmp_path / "a.gin").write_text("include 'b.gin'")
    (tmp_path / "b.gin").write_text("include './a.gin'")
    with pytest.raises(UsageError, match=r"cycle: .*a\.gin -> .*b\.gin -> .*a\.gin"):
        values(tmp_path / "a.gin")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Run.steps = 5\nRun.seed = zero", "line 2"),
        ("Run.steps = (5", "not valid gin"),
        ("include 'absent.gin'", "line 1: there is no file absent.gin"),
        ("A = %B\nB = %A\nRun.steps = %A", "in terms of itself"),
        ("".join(f"M{i} = [%M{i + 1}, %M{i + 1}]\n" for i in range(40)) + "Run.steps = %M0", "too many"),
        ("\0\1\2", "not a text file"),
        ("#" * 2**21, "over 1 MiB"),
    ],
    ids=lambda value: value[:20].strip("\0"),
)
def test_broken_files(tmp_path, text, expected):
    (tmp_path / "a.gin").write_text(text)
    with pytest.raises(UsageError, match=expected):
        values(tmp_path / "a.gin")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("Environment.id=Pong", "Environment.id = 'Pong'"),
        ("Environment.id = ALE/Pong-v5  # Sticky", "Environment.id = 'ALE/Pong-v5'"),
        ("DQN.double=true", "DQN.double = True"),
        ("Run.agent=DQN", "Run.agent = @DQN"),
        ("Run.steps=1M", "Run.steps = 1_000_000"),
        ("Run.steps = 2.5k", "Run.steps = 2_500"),
        ("Run.steps=1,000", "Run.steps = 1_000"),
        ("DQN.head=QuantileRegression", "DQN.head = @QuantileRegression"),
        ("Evaluation.every=1m", "Evaluation.every = 1_000_000"),
        ("Checkpoints.every=5m", "Checkpoints.every = '5m'"),
        ("Environment.kwargs={'a': true}", "the value is not a literal"),
        ("Run.steps =\xa05", "invisible no-break space"),
        ("Run.steps\u200b = 5", "invisible zero width space"),
        ("DQN.double = true  # A\xa0note", "DQN.double = True"),
    ],
)
def test_a_misspelt_value_is_shown_spelt_right(tmp_path, typed, meant):
    (tmp_path / "a.gin").write_text(f"Run.seed = 1\n{typed}\nRun.log_every = 5\n")
    for files, bindings in (([str(tmp_path / "a.gin")], []), ([], [typed])):
        with pytest.raises(UsageError) as caught:
            read_config(files, bindings)
        assert meant in caught.value.message and "ast." not in caught.value.message


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ["é", "Größe", "café – naïve €5", "a/b"])  # noqa: RUF001
def test_text_in_a_value_survives_each_encoding(tmp_path, encoding, text):
    (tmp_path / "a.gin").write_bytes(f"Environment.id = '{text}'\n".encode(encoding))
    assert values(tmp_path / "a.gin") == {"Environment.id": text}


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("text", ["# µ\n", "# ²\n", "A.b = 'a\xa0b'\n", "A.b = '°C'\n"])
def test_a_short_file_is_not_taken_for_another_encoding(tmp_path, encoding, text):
    (tmp_path / "a.gin").write_bytes(text.encode(encoding))
    assert file_text(str(tmp_path / "a.gin"), "--gin") == text


def test_gins_long_spelling_of_a_macro():
    config = read_config((), ["N = 1", "Run.steps = %N", "N/macro.value = 7"])
    assert {key: each.value for key, each in config.bindings.items()} == {"Run.steps": 7}


def test_a_users_file_wins_over_the_shipped_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs" / "dqn.gin").write_text("include 'configs/c51.gin'\nRun.steps = 7")
    assert values("configs/dqn.gin") == values("configs/c51.gin") | {"Run.steps": 7}


@pytest.mark.parametrize("name", sorted(str(path.relative_to(PROJECT)) for path in PROJECT.glob("configs/**/*.gin")))
def test_shipped_configs_build_with_no_idle_binding(cli, name):
    result = cli("--gin", name, "--dry_run", "--json", *bind("Environment.count=1"))
    assert result.json["verdict"] == "start"
    assert "no effect" not in result.err


def test_a_binding_without_effect_is_pointed_out(cli):
    result = cli("--gin", "configs/classic/rainbow.gin", "--dry_run", *bind("DQN.gamma=0.5", "a/Rainbow.gamma=1"))
    assert "no effect" in result.err and "DQN.gamma, a/Rainbow.gamma" in result.err
