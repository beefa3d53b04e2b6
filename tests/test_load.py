"""`batchloom load` as a user runs it, against a real server."""

import json
import re
import subprocess
import sys
import time

import numpy as np
import pytest
import trustme
from click.testing import CliRunner

from batchloom_client.load import Workload
from batchloom_client.load.command import load
from tests.servers import run_batchloom

BRIEF = ["--duration", "0.3", "--warm-up", "0"]


def scores(x):
    return {"scores": x * 2}


def lengths(text):
    return {"length": np.array([len(string) for string in text])}


def weighted(x, weight):
    return {"y": x * weight}


def slow(x):
    time.sleep(0.02)
    return {"y": x}


def run(target, flags, *more):
    return CliRunner().invoke(
        load, ["--target", target, *BRIEF, *flags.split(), *map(str, more)], catch_exceptions=False
    )


def report_of(target, flags, *more):
    result = run(target, flags, *more, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def own_server(launch):
    ops = [f"best={__name__}:scores,top_k=scores", f"pooled={__name__}:scores,segment_max=scores"]
    ops += [f"lengths={__name__}:lengths", f"weighted={__name__}:weighted"]
    ops += [f"slow={__name__}:slow,max_enqueued_batches=1"]
    with launch(op=ops, allowed_batch_sizes="8", batch_timeout_micros=1000, rest_listen="127.0.0.1:0") as server:
        yield server


@pytest.mark.parametrize(
    "flags",
    [
        "--concurrency 8",
        "--rate 500",
        "--unary --concurrency 4 --dtype bfloat16 --shape 3,5,40 --k 7 --priority low --timeout 60",
        "--op segment_max --dtype uint64 --shape 9,2,3 --segments 4",
        "--protocol v2 --concurrency 4 --dtype int8",
        "--protocol v2 --stream --k-as tensor --dtype float16",
        "--protocol v2 --op segment_max --rate 200",
        "--op batch --shape 1..3,10 --shape 2,7 --dtype bool --max-batch-size 8 --batch-timeout-micros 1000",
    ],
)
def test_every_way_of_sending_gets_checked_answers_and_receipts(default_server, flags):
    report = report_of(default_server.target, flags)

    assert report["errors"] == {}
    assert report["ok"] >= report["checked"] > 0 == report["wrong"]
    assert report["ok"] >= report["batches"]["count"] == sum(report["batches"]["reasons"].values())
    assert set(report["batches"]["reasons"]) <= {"timeout", "full", "overflow"}
    latency = report["latency_ms"]
    assert 0 < latency["p50"] <= latency["p90"] <= latency["p99"] <= latency["p999"] <= latency["max"]


def test_repeated_shapes_and_ks_are_a_mix_with_a_line_for_each_kind(default_server):
    flags = "--shape 1,100 --shape 1,5000 --k 5 --k 50 --concurrency 8"

    report, printed = report_of(default_server.target, flags), run(default_server.target, flags).stdout

    assert report["workload"] == "a mix of top_k(input float32 [1, 100|5000], k=5|50)"
    kinds = {kind["workload"]: kind["ok"] for kind in report["kinds"]}
    assert list(kinds) == [f"top_k(input float32 [1, {width}], k={k})" for width in (100, 5000) for k in (5, 50)]
    assert sum(kinds.values()) == report["ok"]
    assert max(kinds.values()) - min(kinds.values()) <= 1
    assert report["checked"] > 0 == report["wrong"]
    assert all(kind in printed for kind in kinds)
    assert f"Interface: {report['interface']}" in printed


@pytest.mark.parametrize(
    ("flags", "label", "kinds"),
    [
        ("--dtype int8 --dtype float64", r"top_k\(input int8 \[1, 1000\], input float64 ", 2),
        ("--op segment_max --shape 4..5,3", r"segment_max\(data float32 \[4\|5, 3\], segment_ids int32 \[4\|5\]", 2),
        ("--op best --input x=float32:1,8 --input x=float32:2,9 --k 3", r"best\(x float32 \[1\|2, 8\|9\], k=3", 2),
        ("--op weighted --input x=float32:1,1..99 --input weight=float32:1,1..99", r"weighted.*1, \d+\.\.\d+\]", 0),
    ],
)
def test_whatever_varies_is_sent_and_labelled(own_server, flags, label, kinds):
    report = report_of(own_server.target, f"{flags} --concurrency 8")

    assert re.match(f"a mix of {label}", report["workload"])
    assert [kind["ok"] > 0 for kind in report["kinds"]] == [True] * kinds
    assert report["errors"] == {}


def test_files_of_different_widths_are_a_mix(default_server, tmp_path):
    for width in (20, 300):
        np.save(tmp_path / f"{width}.npy", np.random.default_rng(0).random((1, width)))

    report = report_of(default_server.target, f"--data {tmp_path}/20.npy --data {tmp_path}/300.npy")

    assert report["workload"] == "a mix of top_k(input float64 [1, 20|300], k=10)"
    assert len(report["kinds"]) == 2


def test_a_text_file_is_a_request_a_line(own_server, tmp_path):
    (texts := tmp_path / "texts.txt").write_text("one\ntwo words\n", encoding="utf-8")

    report = report_of(own_server.target, f"--op lengths --text text={texts} --concurrency 4")

    assert report["workload"] == "lengths(text string [1] of 3|9 bytes)"
    assert report["checked"] > 0 == report["wrong"]


@pytest.mark.parametrize("saved", ["a é\nb\u2028c\nd", "\ufeffa é\r\n\r\nb\u2028c  \r\n\td\r\n", "a é\rb\u2028c\rd\r"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, saved):
    (texts := tmp_path / "texts.txt").write_bytes(saved.encode())

    workload = Workload.read_text("mine", {"text": texts}, rows=2)

    assert [[text.decode() for text in one["text"]] for one in workload.requests] == [["a é", "b\u2028c"], ["d"]]


def test_each_interface_has_its_own_name_in_the_report(default_server):
    ways = {"": "stream", "--unary": "unary", "--op batch": "Unbatch", "--protocol v2": "ModelInfer"}

    for flags, word in ways.items():
        interface = report_of(default_server.target, f"{flags} --concurrency 1 --duration 0.1")["interface"]
        assert [each for each in ways.values() if each in interface] == [word]


@pytest.mark.parametrize("protocol", ["rest", "rest-json"])
@pytest.mark.parametrize(
    "flags",
    [
        "--shape 2,30 --shape 20,9 --dtype bfloat16 --dtype uint64 --k 3 --priority low --timeout 60",
        "--op segment_max --shape 6,2",
        "--op lengths --text text={}",
    ],
)
def test_rest_gets_checked_answers_and_receipts(own_server, tmp_path, protocol, flags):
    (texts := tmp_path / "texts.txt").write_text('caf\u00e9\n"quoted"\n', encoding="utf-8")

    report = report_of(own_server.rest, f"--protocol {protocol} {flags.format(texts)} --concurrency 4 --duration 0.2")

    assert report["errors"] == {}
    assert report["checked"] > 0 == report["wrong"]
    assert report["batches"]["rows"]["max"] <= 8
    assert ("JSON" in report["interface"]) is (protocol == "rest-json")


def test_rest_names_a_refusal_and_a_wrong_port(own_server):
    refused = run(f"http://{own_server.rest}/", "--protocol rest --k 2000")
    grpc_port = run(own_server.target, "--protocol rest")

    assert (refused.exit_code, grpc_port.exit_code) == (1, 1)
    assert re.search("INVALID_ARGUMENT: HTTP 400: .*k=2000 is larger", refused.stderr)
    assert "no HTTP reply" in grpc_port.stderr


def test_padding_comes_from_the_receipts(own_server):
    report = report_of(own_server.target, "--concurrency 1 --shape 2,50")

    assert report["batches"]["count"] == report["ok"]
    assert report["batches"]["rows"]["max"] == 2
    assert report["batches"]["padding"] == 0.75


@pytest.mark.parametrize(
    "flags", ["--op best --input x=float32:1,20 --k 3", "--op pooled --input x=int64:4,3:100 --segments 2"]
)
def test_an_own_op_with_generated_inputs(own_server, flags):
    report = report_of(own_server.target, f"{flags} --concurrency 4 --distinct 4")

    assert report["errors"] == {}
    assert report["checked"] > 0 == report["wrong"]


def test_the_users_files_are_sent_whole_or_cut_into_rows(own_server, tmp_path):
    np.save(logits := tmp_path / "logits.npy", np.asfortranarray(np.arange(60, dtype=">f8").reshape(3, 20)))
    np.savez(named := tmp_path / "named.npz", x=np.ones((8, 2), np.float32), segment_ids=[0, 0, 1, 1, 5, 5, 5, 6])

    whole = report_of(own_server.target, "--concurrency 2 --data", logits)
    cut = report_of(own_server.target, "--concurrency 2 --op pooled --rows 4 --data", named)

    assert whole["workload"] == "top_k(input float64 [3, 20], k=10)"
    assert cut["workload"] == "pooled(x float32 [4, 2], segment_ids int64 [4])"
    assert whole["errors"] == cut["errors"] == {}


@pytest.mark.parametrize("protocol", ["", "--protocol v2 --stream", "--protocol rest"])
def test_overload_shows_as_unavailable_and_can_fail_the_run(own_server, protocol):
    target = own_server.rest if "rest" in protocol else own_server.target

    result = run(target, f"{protocol} --op slow --input x=float32:1,4 --max-error-rate 0 --json")

    report = json.loads(result.stdout)
    assert list(report["errors"]) == ["UNAVAILABLE"]
    assert report["error_rate"] == report["errors"]["UNAVAILABLE"] / (report["ok"] + report["errors"]["UNAVAILABLE"])
    assert result.exit_code == 1
    assert "error rate" in result.stderr


def test_each_missed_threshold_is_named(default_server):
    missed = run(default_server.target, "--min-throughput 1e9 --max-p50-ms 0 --max-p99-ms 0")
    met = run(default_server.target, "--min-throughput 0 --max-p50-ms 1e6 --max-p99-ms 1e6 --max-error-rate 0")

    assert missed.exit_code == 1
    assert re.findall(r"in flight, (\w+)", missed.stderr) == ["throughput", "p50", "p99"]
    assert met.exit_code == 0
    assert "p99.9" in met.stdout


def test_a_sweep_writes_a_line_a_step_and_one_page(default_server, tmp_path):
    page, lines = tmp_path / "report.html", tmp_path / "runs.json"
    flags = ["--rate", "100,400", "--html", page, "--json", lines]

    result = run_batchloom("load", "--target", default_server.target, *BRIEF, *flags)

    assert result.returncode == 0, result.stderr
    assert [json.loads(line)["rate"] for line in lines.read_text().splitlines()] == [100, 400]
    html = page.read_text(encoding="utf-8")
    assert "<td>100 a second</td>" in html
    assert "<td>400 a second</td>" in html
    assert "Plotly.newPlot" in html
    assert not re.search(r"<script[^>]* src=", html)


def test_mutual_tls(launch, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "own.pem")

    with launch(tls_cert=pem, tls_key=pem, tls_client_ca=ca, rest_listen="127.0.0.1:0") as server:
        for protocol, target in {"native": server.target, "v2": server.target, "rest": server.rest}.items():
            flags = ["--tls-ca", ca, "--tls-cert", pem, "--tls-key", pem]
            assert report_of(target, f"--protocol {protocol} --concurrency 2", *flags)["ok"]
        assert run(server.target, "--tls-ca", ca).exit_code == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--k 2000", "INVALID_ARGUMENT: k=2000 is larger than the row width, 1000"),
        ("--shape 1,100 --shape 1,20 --k 50", "INVALID_ARGUMENT: k=50 is larger than the row width, 20"),
        ("--protocol v2 --stream --k 2000", "INVALID_ARGUMENT: k=2000"),
        ("--op missing --input x=float32:1", "missing"),
    ],
)
def test_a_request_that_the_server_refuses_ends_the_run_at_once(default_server, flags, message):
    result = run(default_server.target, f"{flags} --duration 1000")

    assert result.exit_code == 1
    assert message in result.stderr


def test_no_server(tmp_path):
    result = run(f"unix:{tmp_path}/nobody", "--duration 1000")

    assert result.exit_code == 1
    assert "UNAVAILABLE" in result.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rate 10 --concurrency 2", "either closed or open"),
        ("--rate 1,000", "thousands separators"),
        ("--rate nan", "finite"),
        ("--duration 0", "above 0"),
        ("--shape 1,-5", "such as 1,1000"),
        ("--shape 100000,100000", "a message holds at most"),
        ("--op segment_max --k 3", "--k has no meaning for segment_max"),
        ("--op segment_max --shape 4,4 --segments 5", "5 segments cannot be made from 4 rows"),
        ("--op mine", "needs --input"),
        ("--op mine --input x=float:3", "'float' is not one of"),
        ("--op mine --input x=int8:3:1000", "below 1000 cannot be drawn as int8"),
        ("--model other", "without --protocol v2"),
        ("--max-error-rate 5", "0.01 is 1%"),
        ("--data {}/absent.npy", "absent.npy cannot be read"),
        ("--data {}/text.npy", "another kind of file"),
        ("--data {}/objects.npy", "holds Python objects"),
        ("--data {}/two.npz", "top_k takes input, but was given ['a', 'b']"),
        ("--op mine --data {}/two.npz --rows 1", "the same number of rows"),
        ("--shape 1,9..5", "from its least size to its most"),
        ("--op top_k --op segment_max", "takes one value"),
        ("--op batch --protocol v2", "only --protocol native"),
        ("--op mine --text {}/text.npy", "must be NAME=FILE"),
        ("--op mine --text a={}/wide.txt", "save it as UTF-8"),
        ("--op mine --text a={}/unmarked.txt", "save it as UTF-8"),
        ("--op mine --text a={}/blank.txt", "has no text"),
        ("--op mine --text a={0}/text.npy --text b={0}/one.txt", "the same number of lines"),
        ("--html {}/absent/report.html", "cannot write"),
    ],
)
def test_a_mistake_is_named_before_anything_is_sent(tmp_path, flags, message):
    (tmp_path / "text.npy").write_text("1,2,3\n4,5,6\n")
    (tmp_path / "wide.txt").write_text("one", encoding="utf-16")
    (tmp_path / "unmarked.txt").write_text("one", encoding="utf-16-le")
    (tmp_path / "blank.txt").write_text(" \n\n")
    (tmp_path / "one.txt").write_text("one")
    np.save(tmp_path / "objects.npy", np.array([{}]))
    np.savez(tmp_path / "two.npz", a=[1], b=[1, 2])

    result = run(f"unix:{tmp_path}/nobody", flags.format(tmp_path))

    assert result.exit_code == 2
    assert message in result.stderr


def test_importing_it_loads_neither_the_server_nor_the_report_libraries():
    code = "import sys, batchloom_client.load.command; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()

    assert not {"batchloom_server", "numba", "plotly", "jinja2", "rich", "aiohttp"} & set(modules)
