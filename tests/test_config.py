import re

import pytest

from batchloom_server.settings.schema import Settings, SettingsError
from batchloom_server.settings.sources import flag, load_settings, plain_fields
from tests.servers import ROOT, run_batchloom

CLEAN = 'listen = ["127.0.0.1:1"]\nallowed_batch_sizes = [2, 4]\nbatch_padding_policy = "BATCH_DOWN"\n'


@pytest.fixture
def from_file(tmp_path):
    def load(text, flags=None, environ=None, encoding="utf-8"):
        (tmp_path / "b.toml").write_bytes(text.encode(encoding))
        return load_settings({"config": str(tmp_path / "b.toml")} | (flags or {}), environ or {})

    return load


def test_flags_beat_variables_which_beat_the_file(from_file):
    settings = from_file(
        "max_batch_size = 1\nmax_enqueued_batches = 1\nnum_batch_threads = 1",
        {"max_batch_size": "3"},
        {"BATCHLOOM_MAX_BATCH_SIZE": "2", "BATCHLOOM_MAX_ENQUEUED_BATCHES": "2", "BATCHLOOM_NUM_BATCH_THREADS": ""},
    )
    assert (settings.max_batch_size, settings.max_enqueued_batches, settings.num_batch_threads) == (3, 2, 1)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        'listen = "127.0.0.1:1"\nallowed-batch-sizes = "2, 4,"\nbatch_padding_policy = "batch_down "',
    ],
    ids=["saved on Windows", "typed like flags"],
)
def test_a_file_as_people_write_it_means_the_same(from_file, text):
    assert from_file(text) == from_file(CLEAN)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("max_bach_size = 8", "'max_bach_size' is not a setting; did you mean max_batch_size?"),
        ("max_batch_size = 0", "'max_batch_size' is 0: expected int >= 1"),
        ("max_batch_size = true", "is True: expected int, got bool"),
        ("max_batch_size = 1\nmax-batch-size = 2", "given twice"),
        ('max_message_bytes = "1MiB"', "is '1MiB': expected int"),
        ("socket_mode = 0o660", "socket_mode"),
        ("allowed_batch_sizes = [4, 2]", "[4, 2] must rise strictly"),
        ("allowed_batch_sizes = [2]\nmax_batch_size = 4", "must end at max_batch_size, 4"),
        ("max_batch_size: 8", "not valid TOML"),
        ("[queue.a]", "did you mean queues?"),
        ("[[queues]]\nname = 'a'", "such as [queues.NAME]"),
        ("[queues.a]\nlisten = 'x:1'", "queue 'a': 'listen' is not a setting; it belongs at the top"),
        ("[queues.default]", "taken by the server"),
        ("[ops.a]", "op 'a': function"),
        ("[ops.top_k]\nfunction = 'a:b'", "taken by the server"),
        ("[ops.a]\nfunction = 'a.py'", "module:attribute"),
        ("[ops.a]\nfunction = 'a:b'\ntime_limit_seconds = 1", 'needs workers = "process"'),
    ],
)
def test_a_bad_file_gets_one_line_that_names_the_cause(from_file, text, words):
    with pytest.raises(SettingsError, match=re.escape(words)) as raised:
        from_file(text)
    assert "\n" not in str(raised.value)


def test_another_encoding_is_named(from_file):
    with pytest.raises(SettingsError, match="save it as UTF-8"):
        from_file(CLEAN, encoding="utf-16")


def test_a_misspelt_variable_is_caught_but_those_of_kubernetes_are_not():
    assert load_settings({}, {"BATCHLOOM_PORT": "tcp://10.0.0.1:8500", "BATCHLOOM_SERVICE_HOST": "x"}) == Settings()
    with pytest.raises(SettingsError, match="did you mean BATCHLOOM_MAX_BATCH_SIZE"):
        load_settings({}, {"BATCHLOOM_MAX_BATCHSIZE": "4"})


def test_queues_and_ops_inherit_what_they_leave_out(from_file):
    settings = from_file(
        "allowed_batch_sizes = [2, 8]\nbatch_timeout_micros = 5\n[queues.a]\n[queues.b]\nmax_batch_size = 4\n"
        "[ops.f]\nfunction = 'a:b'\ntop_k = 'y'",
        {"op": ["f=c:d,allowed_batch_sizes=1,3,workers=process"]},
    )
    assert [queue.allowed_batch_sizes for queue in settings.queues.values()] == [(2, 8), (2, 4)]
    own = settings.ops["f"]
    assert (own.function, own.top_k, own.workers, own.row_limit, own.batch_timeout_micros) == (
        "c:d",
        "y",
        "process",
        3,
        5,
    )


def test_every_setting_is_documented():
    page = (ROOT / "docs/settings.md").read_text()
    assert [name for name in plain_fields(Settings) if f"`{flag(name)}" not in page] == []


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--max-batch-size", "many"], "--max-batch-size is 'many'"),
        (["--max-bach-size", "8"], "--max-batch-size"),
        (["--config", "absent.toml"], "cannot read absent.toml"),
        (["--op", "double"], "NAME=module:attribute"),
    ],
)
def test_the_command_exits_with_one_line(arguments, words):
    ran = run_batchloom("serve", *arguments)
    assert ran.returncode and len(ran.stderr.splitlines()) == 1 and words in ran.stderr


def test_the_demo_shows_batches_and_checks_its_answers():
    ran = run_batchloom("demo")
    assert (ran.returncode, ran.stderr) == (0, "")
    assert re.search(r"[A-L]\.", ran.stdout) and "batch_index" in ran.stdout and "All 12 answers match" in ran.stdout
