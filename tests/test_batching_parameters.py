"""--batching-parameters-file, TensorFlow Serving's batching file."""

import pytest

from batchloom_server.settings.schema import SettingsError
from batchloom_server.settings.sources import load_settings
from tests.checks import refused, scores
from tests.servers import local_server

TYPICAL = """\
# Tuned for the ranker
max_batch_size { value: 32 }
batch_timeout_micros { value: 2000 }
max_enqueued_batches { value: 1000000 }
num_batch_threads { value: 3 }
allowed_batch_sizes: 8
allowed_batch_sizes: 32
"""
SPLITTING = """\
max_batch_size { value: 128 }
enable_large_batch_splitting { value: true }
max_execution_batch_size { value: 4 }
allowed_batch_sizes: [2, 4, 128]
thread_pool_name { value: "pool" }
pad_variable_length_inputs: true
"""


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8"):
        path = tmp_path / "batching.config"
        path.write_bytes(text.encode(encoding))
        return {"batching_parameters_file": str(path)}

    return save


@pytest.mark.parametrize("text", [TYPICAL, "\ufeff" + TYPICAL.replace("\n", "\r\n"), TYPICAL.replace(" {", ": {")])
def test_every_field_keeps_its_meaning(saved, text):
    settings = load_settings(saved(text))
    assert (settings.row_limit, settings.allowed_batch_sizes, settings.batch_timeout_micros) == (32, (8, 32), 2000)
    assert (settings.max_enqueued_batches, settings.worker_count) == (1_000_000, 3)


async def test_what_is_left_out_takes_tensorflow_servings_default(saved):
    async with local_server(**saved("")) as server:
        assert (await server.client.top_k(scores(1000, 2), k=1)).receipts[0].size == 1000
        with refused("INVALID_ARGUMENT", "max_batch_size=1000"):
            await server.client.top_k(scores(1001, 2), k=1)


async def test_splitting_uses_the_execution_size_and_the_rest_is_named(saved, caplog):
    async with local_server(**saved(SPLITTING)) as server:
        top = await server.client.top_k(scores(9, 2), k=1)
    assert [receipt.padded_size for receipt in top.receipts] == [4, 4, 2]
    for field in ("max_batch_size as a limit on one request", "thread_pool_name", "pad_variable_length_inputs"):
        assert f"{field} is not applied" in caplog.text
    assert "`pad`" in caplog.text and "`unpad`" in caplog.text


@pytest.mark.parametrize(("execution", "allowed"), [(32, [8, 32, 64]), (32, [8, 32]), (24, [8, 32, 64])])
def test_only_the_sizes_that_a_split_batch_can_be_padded_to_are_kept(saved, execution, allowed):
    text = f"""max_batch_size {{ value: 64 }} enable_large_batch_splitting {{ value: true }}
        max_execution_batch_size {{ value: {execution} }} allowed_batch_sizes: {allowed}"""
    settings = load_settings(saved(text))
    assert (settings.row_limit, settings.allowed_batch_sizes) == (32, (8, 32))


def test_every_other_source_can_name_it_and_overrides_it(saved, tmp_path):
    path = saved(TYPICAL)["batching_parameters_file"]
    toml = tmp_path / "batchloom.toml"
    toml.write_text(f"batching_parameters_file = '{path}'\nbatch_timeout_micros = 0\n[queues.bulk]\n")
    settings = load_settings({"config": str(toml), "max_batch_size": 16}, {"BATCHLOOM_NUM_BATCH_THREADS": "1"})
    assert (settings.batch_timeout_micros, settings.worker_count, settings.allowed_batch_sizes) == (0, 1, (8, 16))
    assert settings.queues["bulk"].max_enqueued_batches == 1_000_000
    settings = load_settings({"allowed_batch_sizes": "64"}, {"BATCHLOOM_BATCHING_PARAMETERS_FILE": path})
    assert (settings.row_limit, settings.batch_timeout_micros) == (64, 2000)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("\nmax_batchsize { value: 8 }", r"line 2.*max_batchsize"),
        ("max_batch_size: 8", r"line 1.*max_batch_size \{ value: 32 \}"),
        ("max_batch_size { value: 8", "Expected"),
        ("max_batch_size { value: 8 } max_batch_size { value: 9 }", "multiple"),
        ("max_batch_size { value: 0 }", "max_batch_size is 0"),
        ("max_batch_size { value: 8 } allowed_batch_sizes: 4", "must end at max_batch_size"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(saved, text, words):
    with pytest.raises(SettingsError, match=rf"batching\.config: .*{words}"):
        load_settings(saved(text))
