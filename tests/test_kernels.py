"""The kernels against the plain reference, over shapes and values chosen to reach each of their paths."""

import ctypes
import itertools
import mmap
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from batchloom_client import reference
from batchloom_server.ops import kernels

FLOATS = [np.dtype(dtype) for dtype in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)]
DTYPES = FLOATS + [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
every_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)


@pytest.fixture
def rng():
    return np.random.default_rng(7)


def any_bits(rng, shape, dtype):
    return np.frombuffer(rng.bytes(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape)


def edge_values(dtype):
    """The least value first. For floats: both zeros, subnormals, infinities and the extreme NaNs of each sign."""
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return np.array([limits.min, limits.min + 1, 0, 1, limits.max // 2 + 1, limits.max - 1, limits.max], dtype)
    unsigned, sign = f"u{dtype.itemsize}", 1 << (8 * dtype.itemsize - 1)
    infinity = int(np.array(np.inf, dtype).view(unsigned))
    magnitudes = [infinity, 0, 1, 2, infinity - 1, infinity + 1, sign - 1]
    return np.array([bits | negative for bits in magnitudes for negative in (sign, 0)], unsigned).view(dtype)


def patterned_rows(rng, columns, dtype):
    edges, noise = edge_values(dtype), any_bits(rng, columns, dtype)
    ordinary = rng.normal(50, 15, columns).clip(0, 127).astype(dtype)
    descending, descending_with_ties = (reference.top_k(row, columns)[0] for row in (noise, ordinary))
    # Every magnitude at once keeps a radix sort's buckets uneven, and a bisection's halves empty.
    powers_of_two = (1 << rng.integers(0, 8 * dtype.itemsize - 1, columns)).astype(f"i{dtype.itemsize}").view(dtype)
    mostly_least, nearly_ascending = np.full(columns, edges[0]), descending[::-1].copy()
    mostly_least[rng.integers(0, columns, 5)] = ordinary[0]
    nearly_ascending[-1] = edges[0]
    return np.stack(
        [
            *(noise, ordinary, powers_of_two, mostly_least, nearly_ascending),
            *(descending, descending[::-1], descending_with_ties, descending_with_ties[::-1]),
            *(rng.choice(edges, columns), rng.choice(edges[:6], columns), rng.choice(edges[2:4], columns)),
            *(np.full(columns, edges[0]), np.full(columns, edges[-1])),
        ]
    )


def check_top_k(rows, ks, fully_sorted=None):
    values, indices = kernels.top_k(rows, np.asarray(ks, np.int64))
    want_values, want_indices = fully_sorted or reference.top_k(rows, rows.shape[1])
    wanted = np.arange(rows.shape[1]) < np.asarray(ks)[:, None]
    assert (values.dtype, indices.dtype) == (rows.dtype, np.int32)
    assert np.array_equal(indices, want_indices[wanted]), f"shape {rows.shape}, ks {ks}"
    assert values.tobytes() == want_values[wanted].tobytes()


def segment_max_alone(data, ids, first_id=0):
    return kernels.segment_max(data, ids, np.array([0, len(ids)]), np.array([first_id]))[0]


def segment_ids(rng, lengths, dtype=np.int32):
    """Ids for segments of these lengths, with gaps here and there."""
    return np.repeat(np.cumsum(rng.choice([1, 1, 1, 2, 20], len(lengths))) - 1, lengths).astype(dtype)


def before_unreadable_page(array):
    """A copy whose last byte is the last that may be touched."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    copy = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@every_dtype
def test_top_k_matches_the_reference(rng, dtype):
    for columns in (1, 2, 4, 7, 8, 9, 16, 31, 32, 33, 64, 65, 97, 255, 257, 1000, 4099, 20_011):
        rows = patterned_rows(rng, columns, dtype)
        fully_sorted = reference.top_k(rows, columns)
        for k in {1, 2, 3, 10, 33, 70, 150, columns // 48, columns // 2, columns - 1, columns}:
            check_top_k(rows, [min(k, columns)] * len(rows), fully_sorted)
        check_top_k(rows, rng.integers(0, columns + 1, len(rows)), fully_sorted)


def test_top_k_of_a_million_columns(rng):
    rows = np.stack([rng.standard_normal(10**6, np.float32), np.arange(10**6, dtype=np.float32)])
    fully_sorted = reference.top_k(rows, 10**6)
    for k in (1, 2, 100, 10**5, 10**6):
        check_top_k(rows, [k, k], fully_sorted)


@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (0, 0), (2, 5)])
def test_top_k_of_nothing_is_empty(shape):
    check_top_k(np.zeros(shape, np.float32), [0] * shape[0])


@every_float
@pytest.mark.parametrize("nan", [np.nan, -np.nan], ids=["nan", "negative nan"])
def test_nan_ranks_highest_wherever_it_stands(dtype, nan):
    rows = np.array(list(itertools.permutations([1, 2, 3, nan])), dtype)
    for k in range(1, 5):
        values, _ = kernels.top_k(rows, np.full(len(rows), k))
        assert values.tobytes() == np.array([[nan, 3, 2, 1][:k]] * len(rows), dtype).tobytes()


@every_dtype
def test_tied_indices_do_not_change_with_k(rng, dtype):
    columns, ks = 300, np.arange(301)
    _, indices = kernels.top_k(np.ones((len(ks), columns), dtype), ks)
    assert indices.tolist() == [index for k in ks for index in range(k)]

    _, indices = kernels.top_k(np.tile(rng.integers(0, 4, columns).astype(dtype), (len(ks), 1)), ks)
    for shorter, longer in itertools.pairwise(np.split(indices, np.cumsum(ks)[:-1])):
        assert np.array_equal(shorter, longer[:-1])


@every_dtype
@pytest.mark.parametrize("id_dtype", [np.int32, np.int64])
def test_segment_max_matches_the_reference_for_each_piece(rng, dtype, id_dtype):
    for columns in (0, 1, 2, 3, 4, 5, 8, 9, 16, 17, 33, 64, 130, 300):
        pieces = [segment_ids(rng, rng.choice([1, 1, 2, 5, 64, 65, 200], count), id_dtype) for count in (12, 1, 5)]
        pieces.append(segment_ids(rng, [3, 600], id_dtype))
        first_ids = np.array([0, pieces[1][0], 0, pieces[3][0] // 2], np.int64)
        bounds = np.cumsum([0, *map(len, pieces)])
        ids = np.concatenate([*pieces, np.zeros(3, id_dtype)])  # ends with padding
        shape, edges = (len(ids), columns), edge_values(dtype)
        ordinary = rng.normal(0, 30, shape).astype(np.int8).astype(dtype)
        for data in (any_bits(rng, shape, dtype), ordinary, rng.choice(edges, shape), rng.choice(edges[:4], shape)):
            output, output_bounds = kernels.segment_max(data, ids, bounds, first_ids)
            assert (output_bounds[0], output_bounds[-1]) == (0, len(output))
            for number, piece in enumerate(pieces):
                want = reference.segment_max(data[bounds[number] : bounds[number + 1]], piece)[first_ids[number] :]
                assert reference.same(output[output_bounds[number] : output_bounds[number + 1]], want), columns


@every_dtype
@pytest.mark.parametrize("columns", [1, 3, 20, 200])
def test_one_row_segments_keep_their_bits(rng, dtype, columns):
    data = np.concatenate([any_bits(rng, (99, columns), dtype), rng.choice(edge_values(dtype), (99, columns))])
    assert segment_max_alone(data, np.arange(len(data))).tobytes() == data.tobytes()


@every_float
def test_segment_max_is_the_same_bits_however_it_is_split_or_ordered(rng, dtype):
    rows, edges = 120, edge_values(dtype)
    nan_bits = any_bits(rng, (rows, 70), dtype).view(f"u{dtype.itemsize}") | edges[1:2].view(f"u{dtype.itemsize}")
    wide = np.where(rng.random((rows, 70)) < 0.03, nan_bits.view(dtype), rng.choice(edges[:4], (rows, 70)))
    ids = np.zeros(rows, np.int32)
    whole = segment_max_alone(wide, ids)
    for columns in (1, 2, 3, 9, 33, 70):
        data, want = wide[:, :columns].copy(), whole[:, :columns].tobytes()
        assert segment_max_alone(rng.permutation(data), ids).tobytes() == want
        for cut in range(1, rows):
            partial, _ = kernels.segment_max(data, ids, np.array([0, cut, rows]), np.array([0, 0]))
            assert segment_max_alone(partial, ids[:2]).tobytes() == want


@pytest.mark.parametrize("columns", [1, 40])
def test_segment_max_of_a_piece_whose_ids_start_high(columns):
    data = np.repeat(np.array([[-3], [-2], [-5]], np.int32), columns, axis=1)
    output = segment_max_alone(data, np.array([2**63 - 3, 2**63 - 3, 2**63 - 1]), first_id=2**63 - 4)
    assert output[:, -1].tolist() == [0, -2, 0, -5]


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "f8"])
def test_kernels_read_nothing_past_their_inputs(rng, dtype):
    for columns in (1, 2, 3, 7, 9, 17, 31, 33, 70, 300, 1001):
        data = before_unreadable_page(rng.integers(0, 100, (150, columns)).astype(dtype))
        for k in (1, min(2, columns), columns):
            check_top_k(data[-3:], [k] * 3)
        for length in (1, 150):
            ids = before_unreadable_page(np.arange(150, dtype=np.int32) // length)
            assert reference.same(segment_max_alone(data, ids), reference.segment_max(data, ids))


def test_inputs_need_no_alignment(rng):
    data = np.frombuffer(b"." + rng.random((100, 100)).tobytes(), np.float64, offset=1).reshape(100, 100)
    ids = np.frombuffer(b"." + (np.arange(100) // 7).tobytes(), np.int64, offset=1)
    check_top_k(data, range(100))
    assert reference.same(segment_max_alone(data, ids), reference.segment_max(data, ids))


def test_threads_do_not_disturb_each_other(rng):
    batches = [rng.standard_normal((16, 5000), np.float32) for _ in range(4)]
    answers = [reference.top_k(rows, 5000) for rows in batches]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda turn: check_top_k(batches[turn % 4], [5 * turn] * 16, answers[turn % 4]), range(200)))


@pytest.mark.parametrize(
    ("rows", "ks"),
    [
        (np.zeros((1, 4)), np.array([5])),
        (np.zeros((1, 4)), np.array([-1])),
        (np.zeros((2, 4)), np.array([1])),
        (np.zeros((1, 4)), np.array([1], np.int32)),
        (np.zeros((2, 4))[:, ::2], np.array([1, 1])),
        (np.zeros((1, 4), ">f4"), np.array([1])),
    ],
)
def test_top_k_refuses_arguments_that_would_corrupt_memory(rows, ks):
    with pytest.raises(ValueError):
        kernels.top_k(rows, ks)


@pytest.mark.parametrize(
    ("ids", "bounds", "first_ids"),
    [
        ([0, 1], [0, 3], [0]),
        ([0, 1], [0, 0, 2], [0, 0]),
        ([0, 1], [0, 2], [1]),
        ([0, 1], [0, 2], [0, 0]),
        ([0], [0, 1], [0]),
        ([0, 2**63 - 1], [0, 2], [0]),
    ],
)
def test_segment_max_refuses_arguments_that_would_corrupt_memory(ids, bounds, first_ids):
    with pytest.raises(ValueError):
        kernels.segment_max(np.zeros((2, 3)), np.array(ids), np.array(bounds), np.array(first_ids))
