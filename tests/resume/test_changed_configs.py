"""A run keeps the settings that a shipped config had when it began, under the same command."""

import pytest

from runner.config.migration import CHANGES, UNBOUND, with_settings_of
from runner.config.reading import read_config
from tests.support.harness import PROJECT, bind, latest, refused
from tests.support.own_loops import proofs
from tests.support.small_runs import SMALL, SMALL_ACKTR

# As in commit cc27da9.
EARLIER = """include 'configs/acktr.gin'
ActorCritic.memory = 'layer_norm_lstm'
ActorCritic.memory_size = 256
KFAC.backtrack = True
ACKTR.value_in_kl = True
KFAC.max_kl = 3e-3
KFAC.statistics_decay = 0.95
"""
TODAY = "configs/acktr_lstm.gin"


def values(config):
    return {key: binding.value for key, binding in config.bindings.items()}


@pytest.mark.parametrize("change", CHANGES, ids=lambda change: change.key)
def test_each_change_names_todays_value(change):
    assert values(read_config([f"configs/{change.file}"])).get(change.key, UNBOUND) == change.after


def test_only_what_the_release_has_changed_is_kept(tmp_path):
    (tmp_path / "earlier.gin").write_text(EARLIER)
    (tmp_path / "mine.gin").write_text(f"include {TODAY!r}\nKFAC.max_kl = 5e-4")
    (tmp_path / "copy.gin").write_text((PROJECT / TODAY).read_text().replace("'acktr.gin'", "'configs/acktr.gin'"))
    earlier = read_config([str(tmp_path / "earlier.gin")])

    def differences(file, accepted=()):
        now = values(with_settings_of(earlier.text(), read_config([str(file)]), accepted.__contains__))
        return {key for key, _ in now.items() ^ values(earlier).items()}

    assert differences(TODAY) == set()
    assert differences(TODAY, ["KFAC.max_kl"]) == differences(tmp_path / "mine.gin") == {"KFAC.max_kl"}
    assert len(differences(tmp_path / "copy.gin")) == 5


@pytest.mark.thorough
def test_the_same_command_resumes_it(cli):
    (cli.cwd / "earlier.gin").write_text(EARLIER)
    flags = [*SMALL, *SMALL_ACKTR, "--env", "CartPole-v1"]
    for name, steps in (("twin", 90), ("run", 30)):
        cli("--gin", "earlier.gin", *flags, "--base_dir", name, "--steps", steps)
    flags = ["--gin", TODAY, *flags, "--base_dir", "run"]
    for steps in (60, 90):
        assert "The run keeps ActorCritic.memory_bypass at its default" in cli(*flags, "--steps", steps).err
    assert latest(cli.cwd / "run").manifest.digest == latest(cli.cwd / "twin").manifest.digest
    assert proofs(cli.cwd / "run") == ["verified"] * 2
    assert list(refused(cli, *flags, *bind("KFAC.max_kl=5e-4"))[0]) == ["config.KFAC.max_kl"]
