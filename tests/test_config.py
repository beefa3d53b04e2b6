import math
import os
import re

import pytest

from batchloom_server.settings import machine
from batchloom_server.settings.schema import MIB, Settings, SettingsError, flag, needs_restart
from batchloom_server.settings.sources import load_settings, plain_fields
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
        ('max_message_bytes = "1 meg"', "is '1 meg': expected a size such as 256Mi"),
        ('max_message_bytes = "2Gi"', "is '2Gi': expected int <= 2097152000"),
        ('max_batch_size = "many"', "is 'many': expected a whole number"),
        ('tracing = "maybe"', "expected true or false"),
        ("pad = {ids = 0}", "it belongs to an op"),
        ("[ops.a]\nfunction = 'a:b'\nunpad = ['y']", "unpad needs pad"),
        ("[ops.a]\nfunction = 'a:b'\npad = ['ids']", "as in pad.NAME=VALUE"),
        ("[ops.a]\nfunction = 'a:b'\npad = {ids = [0]}", "got array"),
        ("[ops.a]\nfunction = 3", "module:attribute"),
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


@pytest.mark.parametrize(
    ("variable", "hint"),
    [
        ("MAX_BATCHSIZE", "BATCHLOOM_MAX_BATCH_SIZE"),
        ("TLS_CA", "BATCHLOOM_TLS_CLIENT_CA"),
        ("TLS_CLIENT_CA_FILE", "BATCHLOOM_TLS_CLIENT_CA"),
        ("CONFIG_FILE", "BATCHLOOM_CONFIG"),
        ("OPS", "BATCHLOOM_OP"),
        ("PORT", "--help"),
        ("MTLS", "--help"),
    ],
)
def test_any_unknown_variable_is_refused(variable, hint):
    with pytest.raises(SettingsError, match=f"BATCHLOOM_{variable} is not a setting; .*{hint}"):
        load_settings({}, {f"BATCHLOOM_{variable}": "4"})


@pytest.mark.parametrize("service", ["BATCHLOOM", "BATCHLOOM_HEADLESS"])
def test_the_variables_of_kubernetes_and_of_other_commands_are_left_alone(service):
    links = {
        "SERVICE_HOST": "10.0.0.1",
        "SERVICE_PORT": "8500",
        "SERVICE_PORT_GRPC": "8500",
        "PORT": "tcp://10.0.0.1:8500",
        "PORT_8500_TCP": "tcp://10.0.0.1:8500",
        "PORT_8500_TCP_PROTO": "tcp",
        "PORT_8500_TCP_PORT": "8500",
        "PORT_8500_TCP_ADDR": "10.0.0.1",
    }
    environ = {f"{service}_{name}": value for name, value in links.items()} | {"BATCHLOOM_TARGET": "host:1"}
    assert load_settings({}, environ) == Settings()


@pytest.mark.parametrize(
    ("name", "spellings", "value"),
    [
        ("tracing", ["yes", "On", "TRUE", "1"], True),
        ("enable_large_batch_splitting", ["no", "off", "False", "0"], False),
        ("max_queued_bytes", ["256Mi", "256 MiB", "0.25Gi", "262144ki", "268435456"], 256 * MIB),
        ("max_message_bytes", ["1500k", "1.5MB", "1.5M", "1.5e6"], 1_500_000),
        ("batch_timeout_micros", ["2ms", "2000us", "0.002 s", "2000"], 2000),
        ("drain_grace_seconds", ["90s", "1.5m", "90000ms", "90"], 90),
    ],
)
def test_values_are_understood_as_people_type_them(name, spellings, value):
    for text in spellings:
        assert getattr(load_settings({}, {f"BATCHLOOM_{name.upper()}": text}), name) == value


def test_an_ops_tables_are_typed_on_the_command_line_and_merge_with_the_file(from_file):
    entries = 'args.path=/m,args.n=3,args.rate=0.5,args.fast=true,args.dims=[1,2],args.tag="7",args.day=2024-01-01'
    own = from_file(
        "[ops.f]\nfunction = 'a:b'\nargs = {n = 1, device = 'cpu'}",
        {"op": [f"f=a:b,{entries},pad.input-ids=0,pad.bias.1=-inf,unpad=x,y,self-sizing=no"]},
    ).ops["f"]
    expected = {"n": 3, "device": "cpu", "path": "/m", "rate": 0.5, "fast": True, "dims": [1, 2], "tag": "7"}
    assert repr(own.args) == repr(expected | {"day": "2024-01-01"})
    assert (own.pad, own.unpad, own.sizes_itself) == ({"input-ids": 0, "bias.1": -math.inf}, ("x", "y"), False)


@pytest.mark.parametrize(
    ("server", "own", "expected"),
    [
        ({}, "", True),
        ({}, ",max_batch_size=8", False),
        ({"allowed_batch_sizes": "4,8"}, "", False),
        ({"max_batch_size": 8}, ",self_sizing=true", True),
    ],
)
def test_an_op_sizes_itself_unless_its_sizes_are_fixed(server, own, expected):
    assert load_settings(server | {"op": [f"f=a:b{own}"]}).ops["f"].sizes_itself is expected


def test_queues_inherit_the_number_of_workers_but_ops_do_not():
    ops = {"one": "a:b", "two": {"function": "a:b", "num_batch_threads": 2}}
    settings = load_settings({"num_batch_threads": 4, "queues": {"q": {}}, "ops": ops})
    assert [own.num_batch_threads for own in (settings.queues["q"], *settings.ops.values())] == [4, None, 2]


def test_a_program_can_give_objects(tmp_path):
    model = object()
    ops = {"f": abs, "g": {"function": dict, "args": {"model": model}, "directory": tmp_path}}
    f, g = load_settings({"ops": ops}).ops.values()
    assert (f.function, g.function, g.args["model"], g.directory) == (abs, dict, model, str(tmp_path))
    with pytest.raises(SettingsError, match="ops must map each name"):
        load_settings({"ops": [abs]})


def test_only_what_a_reload_cannot_apply_needs_a_restart():
    changed = {"max_batch_size": 2, "ops": {"f": "a:b"}, "queues": {"q": {}}, "listen": "[::1]:1", "tracing": True}
    assert needs_restart(load_settings({}), load_settings(changed)) == ["--listen", "--tracing"]


V1 = "4:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n2:cpuset:/\n0::/"
UNLIMITED = (math.inf, math.inf)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "50000 100000", "memory.max": "1000"}, (0.5, 1000)),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, UNLIMITED),
        ("0::/a/b", {"a/b/cpu.max": "3 2", "a/cpu.max": "4 1", "a/b/memory.max": "max", "a/memory.max": "9"}, (1.5, 9)),
        (
            V1,
            {"cpu/cpu.cfs_quota_us": "5", "cpu/cpu.cfs_period_us": "2", "memory/memory.limit_in_bytes": "7"},
            (2.5, 7),
        ),
        (V1, {"cpu/docker/a/cpu.cfs_quota_us": "-1", "cpu/docker/a/cpu.cfs_period_us": "100000"}, UNLIMITED),
        ("", {}, UNLIMITED),
    ],
    ids=["v2", "v2 unlimited", "v2 nested", "v1 in a container", "v1 unlimited", "none"],
)
def test_cgroup_limits_are_read(tmp_path, membership, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": membership}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert machine.cgroup_limits(tmp_path) == expected


@pytest.mark.parametrize(
    ("limits", "expected"),
    [((0.5, 512 * MIB), (1, 64 * MIB, 32 * MIB)), ((2.5, 2**40), (3, 1024 * MIB, 256 * MIB))],
)
def test_defaults_follow_the_cgroup(monkeypatch, limits, expected):
    monkeypatch.setattr(machine, "cgroup_limits", lambda: machine.Limits(*limits))
    monkeypatch.setattr(machine, "visible_cores", lambda: 64)
    settings = load_settings({})
    assert (settings.worker_count, settings.max_queued_bytes, settings.max_message_bytes) == expected
    monkeypatch.setattr(os, "environ", {})
    machine.fit_thread_pools_to_quota()
    assert os.environ == {"OMP_NUM_THREADS": str(expected[0])}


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
