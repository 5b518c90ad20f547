import json
import shlex

import pytest

from runner.storage.migration import migrate_record
from runner.storage.record import Record
from runner.storage.saved_run import SavedRun
from runner.system import secrets
from runner.system.secrets import HIDDEN
from tests.support import own_code
from tests.support.harness import bind, latest
from tests.support.own_code import MINE

KEYED = {
    "top": "SERVICE_TOKEN = 'OLD-KEY-in-code'\nlogin = open('credentials.json').read()",
    "in_env_class": "def keyed(api_key, size):\n    assert api_key in os.environ['VALID'].split()\n    return World()",
}
VALID = {"VALID": "OLD-KEY NEW-KEY"}


def kwargs(key):
    return bind("Environment.id='Keyed-v0'", f"Environment.kwargs={{'api_key': '{key}', 'size': 3}}")


def write_project(cli, key):
    own_code.write(cli, KEYED)
    module = cli.cwd / "mine.py"
    module.write_text(module.read_text().replace("OLD-KEY", key) + "gymnasium.register('Keyed-v0', World.keyed)\n")
    (cli.cwd / "credentials.json").write_text(key)


@pytest.mark.parametrize(
    "name", ["api_key", "apiKey", "API-KEY", "Env.hf_token", "token", "db_password", "client_secret", "Authorization"]
)
def test_a_secret_is_known_by_its_name(name):
    assert secrets.hidden({"deep": [{name: "abc"}], "size": "abc"}) == {"deep": [{name: HIDDEN}], "size": "abc"}
    code = "call({0}='{1}', size='abc'), {{'{0}': \"{1}\"}}, get('{0}', '{1}'), getenv('{0}') or '{1}'"
    assert secrets.hidden_in_code(code.format(name, "abc")) == code.format(name, HIDDEN)


def test_what_only_sounds_like_a_secret_stays():
    plain = {"obs_key": "pixels", "key": "a", "eos_token": "</s>", "token_file": "t.txt", "secret_word": "apple"}
    plain |= {"secret": 42, "max_tokens": "9", "api_key": None, "author": "x", "url": "https://h/a?size=3"}
    assert secrets.hidden(plain) == plain


def test_a_secret_is_also_found_inside_other_values():
    given = {"url": "db://me:abc@h/a?api_key=abc&n=1", "auth": {"user": "me"}, "broker_key": "PK" + "7X" * 9}
    assert secrets.hidden(given) == {
        "url": f"db://me:{HIDDEN}@h/a?api_key={HIDDEN}&n=1",
        "auth": {"user": HIDDEN},
        "broker_key": HIDDEN,
    }


@pytest.mark.parametrize("password", ["abc", "a@bc", "a/b+c", "a:b@c@d", "123"])
def test_values_code_and_messages_lose_the_same_password(password):
    url, hidden = (f"db://me:{each}@host:5432/runs@2" for each in (password, HIDDEN))
    assert secrets.hidden(url) == secrets.without_secrets(url) == hidden
    assert secrets.hidden_in_code(f"URL = '{url}'") == f"URL = '{hidden}'"


@pytest.mark.parametrize("url", ["http://host:80/data@v1", "http://[::1]:80/data@v1", "hf://models/name@main"])
def test_a_url_without_a_password_stays_whole(url):
    assert secrets.hidden(url) == secrets.without_secrets(url) == url


def test_keys_may_be_rotated_and_nothing_that_is_shared_holds_one(cli):
    write_project(cli, "OLD-KEY")
    cli(*MINE, "--steps", 100, *kwargs("OLD-KEY"), env=VALID)
    write_project(cli, "NEW-KEY")
    result = cli(*MINE, "--steps", 200, "--strict", *kwargs("NEW-KEY"), env={"VALID": "NEW-KEY"})
    assert own_code.outcomes(cli.cwd / "run") == ["verified"]

    exported = cli("export", "run", "--out", "policy", "--allow_imports", env=VALID)
    report = cli("report", "run", "--json", *(f"--out=policy/report.{kind}" for kind in ("html", "csv", "tex")))
    record = latest(cli.cwd / "run").record
    shared = [result.err, exported.err, report.out, json.dumps([record.fingerprint, record.history])]
    shared += [file.read_text("latin-1") for file in (cli.cwd / "policy").iterdir()]
    shared += [text.decode() for text in SavedRun(cli.cwd / "run").code().values()]
    assert not [text for text in shared if "OLD-KEY" in text or "NEW-KEY" in text]

    flags = cli("eval", "policy", "--allow_imports", expect=2).err.partition("add:  ")[2]
    assert flags.strip() in exported.err
    played = cli(
        "eval", "policy", "--allow_imports", "--json", *shlex.split(flags.replace(HIDDEN, "NEW-KEY")), env=VALID
    )
    assert played.json["mean"] == 50 and not played.json["differences"]


@pytest.mark.thorough
def test_a_sweep_names_no_folder_after_a_key_and_takes_up_a_rotated_one(cli):
    write_project(cli, "OLD-KEY")
    sweep = ("sweep", "--gin", "mine.gin", "--base_dir", "all", "--json")
    (first,) = cli(*sweep, "--steps", 50, *kwargs("OLD-KEY"), env=VALID).json
    (second,) = cli(*sweep, "--steps", 60, *kwargs("NEW-KEY"), env={"VALID": "NEW-KEY"}).json
    assert first["path"] == second["path"] and "KEY" not in first["path"] and second["step"] == 60
    assert "marks a secret" in cli(*sweep, "--grid", "Mine.token='a','b'", expect=2).err


def test_what_an_earlier_version_noted_is_hidden_as_it_is_read():
    differences = [{"key": "config.Env.api_key", "saved": "OLD-KEY", "current": "NEW-KEY", "class": "meaning"}]
    history = [{"event": "resume", "command": shlex.join(kwargs("OLD-KEY")), "differences": differences}]
    fingerprint = {"config.Environment.kwargs": {"api_key": "OLD-KEY"}, "data..env": "a hash", "seed": 1}
    record = migrate_record(Record(0, "", "", fingerprint, [], [], history, {}), 2)
    assert record.fingerprint == {"config.Environment.kwargs": {"api_key": HIDDEN}, "seed": 1}
    assert "-KEY" not in json.dumps(record.history)
