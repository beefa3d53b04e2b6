"""How to start each server on loopback. A launcher is a value, so equal settings share one running server."""

import json
import shutil
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

import environments
from works import workload

PEERS = environments.HERE / "peers"


class Launch(NamedTuple):
    command: list[str | Path]
    environment: dict[str, str]


class Place(NamedTuple):
    """A server's own scratch directory, which is on tmpfs, and two free ports."""

    directory: Path
    port: int
    second_port: int


@dataclass(frozen=True, kw_only=True)
class Launcher(ABC):
    name: ClassVar[str]
    time_factor: ClassVar[int] = 1
    """How much longer its rounds are. A slow server must still finish several batches in one."""
    pinned: bool = True
    rest: bool = False
    """Whether it serves REST on its second port."""

    @abstractmethod
    def prepare(self, place: Place) -> Launch: ...


@dataclass(frozen=True)
class Batchloom(Launcher):
    name = "batchloom"
    flags: str = ""
    shared_memory: bool = False
    metrics: bool = False
    cold: bool = False
    own_op: str = ""
    """A function of own_ops.py, served under its name."""
    op_settings: str = ""
    release: bool = False

    def prepare(self, place: Place) -> Launch:
        python = environments.python("release") if self.release else sys.executable
        command: list[str | Path] = [python, "-m", "batchloom_server", "serve", *self.flags.split()]
        command += ["--listen", f"127.0.0.1:{place.port}"]
        if self.shared_memory:
            command += ["--shared-memory-dir", place.directory]
        if self.metrics:
            command += ["--http-listen", f"127.0.0.1:{place.second_port}"]
        if self.rest:
            command += ["--rest-listen", f"127.0.0.1:{place.second_port}"]
        if self.own_op:
            shutil.copy(environments.HERE / "own_ops.py", place.directory)
            shutil.copytree(PEERS, place.directory / "peers")
            command += ["--op", f"{self.own_op}=own_ops:{self.own_op},{self.op_settings}".rstrip(",")]
        return Launch(command, {"NUMBA_CACHE_DIR": str(place.directory / "cache")} if self.cold else {})

    def __str__(self) -> str:
        flags = [
            self.flags,
            self.op_settings,
            "--shared-memory-dir" * self.shared_memory,
            "--http-listen" * self.metrics,
        ]
        settings = f"`{' '.join(filter(None, flags))}`" if any(flags) else "defaults"
        return f"commit {environments.RELEASE}, {settings}" if self.release else settings


@dataclass(frozen=True)
class Peer(Launcher):
    """Serves one workload, as a model with the op's name."""

    work: str
    max_batch_size: int = 64
    delay_micros: int = 0
    instances: int = 1
    tuned: bool = False
    """batchloom gives itself SCHED_BATCH and higher malloc thresholds, so each peer is tried with them too."""

    def _launch(self, command: list[str | Path], **environment: object) -> Launch:
        environment |= {"PYTHONPATH": PEERS, "K": workload(self.work).k or 0, "OPENBLAS_NUM_THREADS": 1}
        if self.tuned:
            command = ["chrt", "--batch", "0", *command]
            environment |= {"MALLOC_MMAP_THRESHOLD_": 32 * 2**20, "MALLOC_TRIM_THRESHOLD_": 64 * 2**20}
        return Launch(command, {name: str(value) for name, value in environment.items()})

    def __str__(self) -> str:
        parts = [f"batch {self.max_batch_size}", f"delay {self.delay_micros} µs" * (self.max_batch_size > 1)]
        parts += [f"{self.instances} instances" * (self.instances > 1), "tuned" * self.tuned]
        return ", ".join(filter(None, parts))


_TRITON_TENSORS = {
    "top_k": """
        input { name: "input" data_type: TYPE_FP32 dims: -1 }
        output { name: "values" data_type: TYPE_FP32 dims: -1 }
        output { name: "indices" data_type: TYPE_INT64 dims: -1 }""",
    "segment_max": """
        input { name: "data" data_type: TYPE_FP32 dims: [-1, -1] allow_ragged_batch: true }
        input { name: "segment_ids" data_type: TYPE_INT32 dims: -1 allow_ragged_batch: true }
        output { name: "output" data_type: TYPE_FP32 dims: [-1, -1] }""",
}


class Triton(Peer):
    """The tritonserver program in NVIDIA's pytriton wheel, run directly with the Python backend."""

    name = "Triton"

    def prepare(self, place: Place) -> Launch:
        version, op = environments.OLDER_PYTHONS["triton"], workload(self.work).op
        packages = environments.WORK / "triton" / "lib" / f"python{version}" / "site-packages"
        triton = packages / "pytriton" / "tritonserver"
        model = place.directory / "models" / op
        (model / "1").mkdir(parents=True)
        shutil.copy(PEERS / "triton_model.py", model / "1" / "model.py")
        shutil.copy(PEERS / "numpy_ops.py", model / "1")
        (model / "config.pbtxt").write_text(f"""{_TRITON_TENSORS[op]}
            backend: "python"
            max_batch_size: {self.max_batch_size}
            dynamic_batching {{ max_queue_delay_microseconds: {self.delay_micros} }}
            instance_group {{ kind: KIND_CPU count: {self.instances} }}""")
        # The wheel keeps a stub for each Python version outside the backend's directory, where Triton looks for it.
        backend = environments.WORK / "triton" / "backends" / "python"
        if not backend.exists():
            shutil.copytree(triton / "backends" / "python", backend)
            shutil.copy(triton / "python_backend_stubs" / version / "triton_python_backend_stub", backend)
        command: list[str | Path] = [triton / "bin" / "tritonserver", "--disable-auto-complete-config"]
        command += [f"--model-repository={model.parent}", f"--backend-directory={backend.parent}"]
        command += ["--grpc-address=127.0.0.1", f"--grpc-port={place.port}", "--grpc-infer-allocation-pool-size=128"]
        command += [f"--allow-{door}=false" for door in ("metrics", "sagemaker", "vertex-ai")]
        command += [f"--allow-http={str(self.rest).lower()}", "--http-address=127.0.0.1"]
        command += [f"--http-port={place.second_port}"]
        command += [f"--backend-config=python,shm-default-byte-size={32 * 2**20}", "--exit-timeout-secs=1"]
        command += [f"--backend-config=python,shm-region-prefix-name={place.directory.name}-"]
        libraries = f"{environments.python('triton').resolve().parent.parent}/lib:{packages}/nvidia_pytriton.libs"
        return self._launch(
            command, LD_LIBRARY_PATH=libraries, PATH=f"{environments.python('triton').parent}:/usr/bin:/bin"
        )


@dataclass(frozen=True)
class Mosec(Peer):
    name = "mosec"
    delay_micros: int = 1000  # The least that it takes.

    def prepare(self, place: Place) -> Launch:
        command: list[str | Path] = [environments.python("mosec"), PEERS / "mosec_server.py", "--log-level=warning"]
        command += ["--address=127.0.0.1", f"--port={place.port}", f"--path={place.directory / 'sockets'}"]
        width = next(iter(workload(self.work).requests[0].values())).shape[1]
        return self._launch(command, WIDTH=width, MAX_BATCH_SIZE=self.max_batch_size, INSTANCES=self.instances)


class MLServer(Peer):
    name = "MLServer"
    time_factor = 2

    def prepare(self, place: Place) -> Launch:
        settings = {"host": "127.0.0.1", "grpc_port": place.port, "http_port": place.second_port}
        settings |= {"debug": False, "metrics_endpoint": None, "parallel_workers": 0}
        model = {"name": workload(self.work).op, "implementation": "mlserver_model.Model"}
        batching = {"max_batch_size": self.max_batch_size, "max_batch_time": self.delay_micros / 1e6}
        (place.directory / "settings.json").write_text(json.dumps(settings))
        (place.directory / "model-settings.json").write_text(json.dumps(model | batching))
        return self._launch([environments.python("mlserver").with_name("mlserver"), "start", place.directory])
