"""Record real TensorFlow outputs as golden vectors (format: README.md).

    python make_vectors.py --seed 1 --out public

Every expected value and error code comes from TensorFlow; nothing here computes an answer.
"""

import argparse
import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import ml_dtypes
import numpy as np
import tensorflow as tf

FLOATS = ["float16", "bfloat16", "float32", "float64"]
INTS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
DTYPES = FLOATS + INTS
CODES = {
    tf.errors.INVALID_ARGUMENT: "INVALID_ARGUMENT",
    tf.errors.DEADLINE_EXCEEDED: "DEADLINE_EXCEEDED",
    tf.errors.ALREADY_EXISTS: "ALREADY_EXISTS",
    tf.errors.UNAVAILABLE: "UNAVAILABLE",
}
GAP_S = 0.03  # pause between staggered callers
TIMEOUT_US = 500_000  # longer than any case's whole arrival sequence

PROFILES = {
    "public": {
        "dists": ["normal", "ties", "bits", "negative"],
        "columns": [5, 8, 16, 24, 33, 64],
        "long": 1000,
        "lead": (1, 4),
        "widths": [1, 2, 4, 8, 19],
        "rows": (4, 24),
        "gap": 4,
        "batch_sizes": [4, 6, 8],
    },
}


def np_dtype(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


class Draw:
    """Seeded inputs. Never yields NaN or a subnormal: TensorFlow is erratic on both."""

    def __init__(self, seed, profile):
        self.rng = np.random.default_rng(seed)
        self.profile = profile

    def between(self, low, high):
        return int(self.rng.integers(low, high, endpoint=True))

    def pick(self, options):
        if isinstance(options, str):
            options = self.profile[options]
        return options[self.between(0, len(options) - 1)]

    def lead(self, count):
        return tuple(self.between(*self.profile["lead"]) for _ in range(count))

    def trailing(self, count):
        return (*self.lead(count - 1), self.pick("widths")) if count else ()

    def values(self, name, shape, dist=None):
        dist = dist or self.pick("dists")
        return self._flat(name, int(np.prod(shape)), dist).reshape(shape)

    def _flat(self, name, size, dist):
        rng, dtype, is_float = self.rng, np_dtype(name), name in FLOATS
        info = ml_dtypes.finfo(dtype) if is_float else np.iinfo(dtype)
        if dist == "bits":
            out = np.frombuffer(rng.bytes(size * dtype.itemsize), dtype).copy()
            if is_float:
                with np.errstate(invalid="ignore"):
                    out[~(np.abs(out.astype(np.float64)) >= float(info.tiny))] = 1
            return out
        if dist in ("ascending", "descending"):
            out = self._flat(name, size, "wide")
            order = np.argsort(out.astype(np.float64) if is_float else out, kind="stable")
            return out[order if dist == "ascending" else order[::-1]]
        if dist == "runs":
            return np.repeat(self._flat(name, size, "wide"), self.between(2, 6))[:size]
        if dist in ("normal", "wide", "negative"):
            out = rng.normal(0, 40, size)
            if dist == "wide":
                out = rng.standard_cauchy(size).clip(-2000, 2000) * 25
            if dist == "negative":
                out = -np.abs(out) - 1
            if is_float:
                return np.where(np.abs(out) < 1e-3, 1, out).astype(dtype)
            out = np.abs(out) if info.min == 0 else out
            return out.clip(max(info.min, -1e9), min(info.max, 1e9)).astype(dtype)
        if dist == "neighbours" and is_float:  # one unit in the last place apart
            bits = np.dtype(f"u{dtype.itemsize}")
            return (np.ones(size, dtype).view(bits) + rng.integers(0, 9, size).astype(bits)).view(dtype)
        if dist == "neighbours":  # 64-bit ones collide if routed through float64
            base = 2**53 if name == "int64" else info.max // 2
            pool = [base + step for step in range(-2, 6)]
        elif dist == "ties":
            pool = [0, 1, 2, 3]
        elif dist == "zeros":
            pool = [0.0, -0.0, -1.0]
        elif dist == "lowest":
            pool = [-np.inf] if is_float else [info.min]
        elif dist == "extremes" and is_float:
            top, tiny = float(info.max), float(info.tiny)
            pool = [np.inf, -np.inf, top, -top, tiny, -tiny, 0.0, 1.0]
        elif dist == "extremes":
            pool = [info.min, info.min + 1, 0, 1, info.max - 1, info.max]
        else:
            raise ValueError(dist)
        return np.array(pool, dtype)[rng.integers(0, len(pool), size)]

    def segment_ids(self, rows, layout):
        steps = (self.rng.random(rows) < 0.35).astype(np.int64)
        if layout == "single":
            steps[:] = 0
        if layout == "distinct":
            steps[:] = 1
        if layout in ("gaps", "offset"):
            steps[-1] = 1
            steps *= self.rng.integers(2, self.profile["gap"], rows, endpoint=True)
        steps[0] = self.between(1, self.profile["gap"]) if layout == "offset" else 0
        return np.cumsum(steps)


class Recording:
    def __init__(self):
        self.cases = []
        self.files = {}

    def add(self, file, op, label, attrs, body, **extra):
        """Index one case, moving every array in `body` into `file`."""
        name = f"{op}-{sum(case['op'] == op for case in self.cases):03d}-{label}"
        arrays = self.files.setdefault(file, {})

        def store(node, key):
            if isinstance(node, dict):
                return {k: store(v, f"{key}.{k}") for k, v in node.items()}
            if isinstance(node, list):
                return [store(v, f"{key}.{i}") for i, v in enumerate(node)]
            if isinstance(node, (np.ndarray, np.generic)):
                array = np.array(node, order="C")
                dtype = array.dtype.name
                arrays[key] = array.view(np.uint16) if dtype == "bfloat16" else array
                return {"key": key, "dtype": dtype, "shape": list(array.shape)}
            return node

        head = {"name": name, "op": op, "file": file, "attrs": attrs, **extra}
        self.cases.append(head | store(body, name.rsplit("-", 1)[0]))
        return name

    def write(self, out, header):
        out.mkdir(parents=True, exist_ok=True)
        for file, arrays in self.files.items():
            np.savez_compressed(out / file, **arrays)
        lines = ",\n".join(json.dumps(case) for case in self.cases)
        (out / "cases.json").write_text(f'{json.dumps(header)[:-1]}, "cases": [\n{lines}\n]}}\n')


def outcome(call):
    try:
        return {"outputs": call()}
    except tf.errors.OpError as error:
        return {"error": CODES[error.error_code]}


def record_topk(rec, draw):
    def case(label, x, k, is_sorted=True):
        def call():
            # TensorFlow 2.21 refuses the attr-k TopK op; TopKV2 shares its kernel.
            values, indices = tf.raw_ops.TopKV2(input=x, k=k, sorted=is_sorted)
            return {"values": values.numpy(), "indices": indices.numpy()}

        attrs = {"k": k, "sorted": is_sorted, "T": x.dtype.name}
        body = {"inputs": {"input": x}} | outcome(call)
        order = "exact" if is_sorted else "free"
        rec.add("topk.npz", "TopK", f"{x.dtype.name}_{label}", attrs, body, order=order)

    def shape(rank):
        return (*draw.lead(rank - 1), draw.pick("columns"))

    for name in DTYPES:
        for rank in (1, 2, 3, 4):
            dims = shape(rank)
            case(f"rank{rank}", draw.values(name, dims), draw.between(2, dims[-1] - 1))
        case("ties_k1", draw.values(name, shape(2), "ties"), 1)
        dims = shape(2)
        case("ties_cut", draw.values(name, dims, "ties"), draw.between(2, dims[-1] - 1))
        dims = shape(2)
        case("extremes_full", draw.values(name, dims, "extremes"), dims[-1])
        dims = shape(3)
        case("extremes_cut", draw.values(name, dims, "extremes"), draw.between(1, dims[-1] - 1))
        dims = shape(2)
        case("neighbours", draw.values(name, dims, "neighbours"), draw.between(1, dims[-1]))
        dims = shape(2)
        x = draw.values(name, dims, draw.pick(["ties", "runs", "bits"]))
        case("unsorted", x, draw.between(2, dims[-1] - 1), is_sorted=False)
        case("long", draw.values(name, (2, draw.profile["long"])), draw.between(5, 200))
    for name in FLOATS:
        dims = shape(2)
        for label, k in (("k1", 1), ("cut", draw.between(2, dims[-1] - 1)), ("full", dims[-1])):
            case(f"signed_zeros_{label}", draw.values(name, dims, "zeros"), k)
        case("all_minus_inf", draw.values(name, shape(2), "lowest"), draw.between(1, 3))
    n, m = draw.pick("columns"), draw.between(2, 4)
    for label, dims, k in [
        ("k0", (m, n), 0),
        ("k0_rank1", (n,), 0),
        ("no_rows", (0, n), 2),
        ("empty_middle", (m, 0, n), 1),
        ("no_columns", (m, 0), 0),
        ("empty_vector", (0,), 0),
        ("one_column", (m, 1), 1),
        ("k_above_n", (m, n), n + 1),
        ("k_above_n_rank1", (n,), n + m),
        ("k_above_n_no_rows", (0, n), n + 1),
        ("k1_no_columns", (m, 0), 1),
        ("k_negative", (m, n), -1),
        ("scalar_k0", (), 0),
        ("scalar_k1", (), 1),
    ]:
        case(label, draw.values(draw.pick(DTYPES), dims), k)


def record_segment_max(rec, draw):
    def case(label, data, ids, index_type=None):
        index_type = index_type or ("int32", "int64")[len(rec.cases) % 2]
        ids = np.array(ids, index_type)

        def call():
            return {"output": tf.raw_ops.SegmentMax(data=data, segment_ids=ids).numpy()}

        attrs = {"T": data.dtype.name, "Tindices": index_type}
        body = {"inputs": {"data": data, "segment_ids": ids}} | outcome(call)
        rec.add("segment_max.npz", "SegmentMax", f"{data.dtype.name}_{label}", attrs, body)

    for name in DTYPES:
        for label, rank, layout, dist in [
            ("rank1", 1, "dense", None),
            ("rank2", 2, "gaps", None),
            ("rank3", 3, "offset", None),
            ("rank4", 4, "dense", None),
            ("one_segment", 2, "single", None),
            ("one_row_each", 2, "distinct", None),
            ("gaps_beside_negatives", 2, "offset", "negative"),
            ("extremes", 2, "gaps", "extremes"),
            ("neighbours", 2, "dense", "neighbours"),
            ("all_lowest", 2, "gaps", "lowest"),
            ("long", 1, "gaps", None),
        ]:
            rows = draw.profile["long"] if label == "long" else draw.between(*draw.profile["rows"])
            data = draw.values(name, (rows, *draw.trailing(rank - 1)), dist)
            case(label, data, draw.segment_ids(rows, layout))
    for index_type in ("int32", "int64"):
        w, a = draw.pick("widths"), draw.between(2, draw.profile["gap"])
        for label, dims, ids in [
            ("empty", (0,), []),
            ("no_rows", (0, w, 2), []),
            ("no_columns", (3, 0), [0, a, a]),
            ("far_id", (2,), [a, 5000 * a]),
            ("unsorted_end", (3, w), [0, a, a - 1]),
            ("unsorted_start", (3, w), [a, 0, a + 1]),
            ("negative_first", (3, w), [-1, 0, a]),
            ("negative_all", (2, w), [-a, -1]),
            ("ids_short", (3, w), [0, a]),
            ("ids_long", (2, w), [0, 1, a]),
            ("ids_matrix", (2, w), [[0], [a]]),
            ("ids_scalar", (1, w), 0),
            ("data_scalar", (), [0]),
        ]:
            case(label, draw.values(draw.pick(DTYPES), dims), ids, index_type)
    case("ids_int16", draw.values("float32", (2,)), [0, 1], "int16")


def run_staggered(op, attrs, calls):
    """Start one thread per call, GAP_S apart, against one fresh instance of `op`."""
    v1 = tf.compat.v1
    with tf.Graph().as_default() as graph:
        slots = tf.nest.map_structure(lambda x: v1.placeholder(x.dtype), calls[0])
        fetches = getattr(tf.raw_ops, op)(**slots, **attrs)
    config = v1.ConfigProto(inter_op_parallelism_threads=4, intra_op_parallelism_threads=1)
    results = [None] * len(calls)
    with v1.Session(graph=graph, config=config) as session:
        run = session.make_callable(fetches, tf.nest.flatten(slots))
        # A rejected or empty call compiles the graph and leaves no request behind.
        outcome(lambda: run(*warm_up_inputs(op, calls[0])))

        def caller(i):
            results[i] = outcome(lambda: run(*tf.nest.flatten(calls[i])))

        threads = [threading.Thread(target=caller, args=(i,), daemon=True) for i in range(len(calls))]
        for thread in threads:
            thread.start()
            time.sleep(GAP_S)
        for thread in threads:
            thread.join(20)
            if thread.is_alive():
                raise RuntimeError(f"{op} never answered a caller: {attrs}")
    return results


def warm_up_inputs(op, call):
    if op == "Batch":
        return [np.zeros(0, x.dtype) for x in call["in_tensors"]]
    return tf.nest.flatten(call | {"id": np.zeros(2, np.int64)})


def observe(op, attrs, calls):
    results = run_staggered(op, attrs, calls)
    if op != "Batch":
        key = "unbatched_tensor" if op == "Unbatch" else "batched_grad"
        return [{"outputs": {key: r["outputs"]}} if "outputs" in r else r for r in results]
    # Ids are random, so translate them to caller positions.
    position = {int(r["outputs"].id): i for i, r in enumerate(results) if "outputs" in r}
    for result in results:
        if "outputs" in result:
            tensors, index, _ = result["outputs"]
            result["outputs"] = {
                "batched_tensors": list(tensors),
                "members": [position[int(key)] for key in index[:, 0]],
                "start_end": index[:, 1:],
            }
    return results


def observe_stable(job):
    """Repeat until two runs in a row agree, so scheduling jitter is not recorded."""

    def fingerprint(results):
        leaves = [np.asarray(leaf) for leaf in tf.nest.flatten(results)]
        return [(leaf.shape, leaf.tobytes()) for leaf in leaves]

    _, op, attrs, calls = job
    previous = None
    for _ in range(8):
        results = observe(op, attrs, calls)
        if fingerprint(results) == previous:
            return results
        previous = fingerprint(results)
    raise RuntimeError(f"unstable case {job[0]}; rerun on a quieter machine")


def record_jobs(rec, jobs):
    with ThreadPoolExecutor(3) as pool:
        observed = list(pool.map(observe_stable, jobs))
    for (label, op, attrs, calls), results in zip(jobs, observed):
        first = calls[0]
        if op == "Batch":
            types = [x.dtype.name for x in first["in_tensors"]]
        else:
            types = first["batched_tensor" if op == "Unbatch" else "grad"].dtype.name
        body = {"calls": [{"inputs": call} | result for call, result in zip(calls, results)]}
        rec.add("batch.npz", op, label, attrs | {"T": types}, body)
    return observed


def batch_jobs(draw):
    jobs = []

    def job(label, sizes, limit, allowed=(), names=None, rank=None, **overrides):
        names = names or [draw.pick(DTYPES)]
        tails = [draw.trailing((rank or draw.between(1, 2)) - 1) for _ in names]
        calls = [{"in_tensors": [draw.values(n, (rows, *t), "bits") for n, t in zip(names, tails)]} for rows in sizes]
        attrs = {
            "num_batch_threads": 1,
            "max_batch_size": limit,
            "max_enqueued_batches": 10,
            "batch_timeout_micros": TIMEOUT_US,
            "allowed_batch_sizes": list(allowed),
            "grad_timeout_micros": 1_000_000,
        }
        jobs.append((label, "Batch", attrs | overrides, calls))
        return calls

    def sizes(limit):
        return [draw.between(1, max(2, limit * 2 // 3)) for _ in range(draw.between(3, 7))]

    def allowed(limit):
        return sorted({draw.between(1, limit), draw.between(2, limit), limit})

    for i, name in enumerate(DTYPES):
        n = draw.pick("batch_sizes")
        job(f"{name}_round_trip", sizes(n), n, allowed(n), [name], rank=1 + i % 4)
        n = draw.pick("batch_sizes")
        job(f"{name}_unpadded", sizes(n), n, (), [name])
    for count in (2, 2, 3, 3):
        n = draw.pick("batch_sizes")
        job("several_tensors", sizes(n), n, allowed(n), [draw.pick(DTYPES) for _ in range(count)])
    n = draw.pick("batch_sizes")
    job("exact_fill", [1, n - 1, n, 1], n)
    job("no_backfill", [n - 1, 2, 1], n)
    job("lone_padded", [2], 2 * n, [1, n + 1, 2 * n], rank=2)
    job("two_threads", sizes(n), n, allowed(n), num_batch_threads=2)
    job("timeout_zero", [1, 2, 1], n, [2, n], batch_timeout_micros=0)
    job("limit_one", [1, 1, 1], 1)
    job("too_large", [1, n + 1, 1], n)
    job("queue_full", [n - 1, 2, 1, 2], n, max_enqueued_batches=1)
    job("queue_full_padded", [2, n, n - 1], n, [n], max_enqueued_batches=1)
    job("queue_of_two", [n - 1, 2, n - 1], n, max_enqueued_batches=2)
    tensors = job("scalar", [1, 1, 1], n)[1]["in_tensors"]
    tensors[0] = np.ones((), tensors[0].dtype)
    tensors = job("dim0_mismatch", [1, 2, 1], n, names=["float32", "int64"])[1]["in_tensors"]
    tensors[1] = tensors[1][:1]
    job("allowed_repeats", [1], n, [2, 2, n])
    job("allowed_decreasing", [1], n, [2, 1, n])
    job("allowed_ends_low", [1], n, [1, n - 1])
    job("allowed_ends_high", [1], n, [1, n + 1])
    job("threads_zero", [1], n, num_batch_threads=0)
    job("limit_zero", [1], 0)
    job("timeout_negative", [1], n, batch_timeout_micros=-1)
    return jobs


def unbatch_jobs(draw, jobs, observed):
    """Feed recorded Batch outputs to Unbatch and UnbatchGrad in shuffled order."""
    out, wait = [], {"timeout_micros": TIMEOUT_US}
    for (label, _, _, calls), results in zip(jobs, observed):
        if not label.endswith("round_trip"):
            continue
        ids = draw.values("int64", (len(calls),), "bits")
        forward, backward = [], []
        for call, result, key in zip(calls, results, ids):
            got, x = result["outputs"], call["in_tensors"][0]
            index = np.column_stack([ids[got["members"]], got["start_end"]])
            common = {"batch_index": index, "id": np.array(key)}
            grad = draw.values(x.dtype.name, x.shape, "bits")
            forward.append(common | {"batched_tensor": got["batched_tensors"][0]})
            backward.append(common | {"original_input": got["batched_tensors"][0], "grad": grad})
        for op, attrs, stage in (("Unbatch", wait, forward), ("UnbatchGrad", {}, backward)):
            out.append((label, op, attrs, [stage[i] for i in draw.rng.permutation(len(stage))]))

    name, width, key = draw.pick(DTYPES), draw.pick("widths"), draw.between(1, 2**62)
    no_index = np.zeros((0, 3))

    def forward_call(rows, index, own=key):
        data = draw.values(name, (rows, width))
        return {"batched_tensor": data, "batch_index": np.array(index, np.int64), "id": np.array(own, np.int64)}

    def backward_call(rows, index, own=key):
        call = forward_call(rows, index, own)
        call["original_input"] = call.pop("batched_tensor")
        return call | {"grad": draw.values(name, (2, width))}

    for label, calls in [
        ("never_delivered", [forward_call(0, no_index)]),
        ("same_id_twice", [forward_call(0, no_index), forward_call(0, no_index)]),
        ("index_two_columns", [forward_call(2, [[key, 0]])]),
        ("index_past_end", [forward_call(2, [[key, 0, 3]])]),
        ("id_vector", [forward_call(2, [[key, 0, 2]], [key])]),
    ]:
        out.append((label, "Unbatch", wait, calls))
    for label, calls in [
        ("same_id_twice", [backward_call(0, no_index), backward_call(0, no_index)]),
        ("index_missing", [backward_call(2, no_index)]),
        ("id_vector", [backward_call(2, [[key, 0, 2]], [key])]),
    ]:
        out.append((label, "UnbatchGrad", {}, calls))
    return out


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    profile = "public"
    rec, draw = Recording(), Draw(args.seed, PROFILES[profile])
    record_topk(rec, draw)
    record_segment_max(rec, draw)
    jobs = batch_jobs(draw)
    record_jobs(rec, unbatch_jobs(draw, jobs, record_jobs(rec, jobs)))
    rec.write(args.out, {"tensorflow": tf.__version__, "seed": args.seed, "profile": profile})
    print(f"{len(rec.cases)} cases written to {args.out}")


if __name__ == "__main__":
    main()
