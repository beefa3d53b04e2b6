"""The server's folders are layers, and each imports only from those below it."""

import ast

from tests.servers import ROOT

PACKAGE = ROOT / "server" / "batchloom_server"
LAYERS = "__main__ cli __init__ hosting app service transports api telemetry engine ops batching settings".split()  # noqa: SIM905


def imported_layers(path):
    package = ["batchloom_server", *path.relative_to(PACKAGE).parts[:-1]]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = [*package[: len(package) + 1 - node.level]] if node.level else []
            names = [".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names]
        else:
            continue
        yield from (name.split(".")[1] for name in names if name.startswith("batchloom_server."))


def layer_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def test_no_layer_imports_from_one_above_it():
    imports = {(layer_of(path), used, path.name) for path in PACKAGE.rglob("*.py") for used in imported_layers(path)}
    assert ("engine", "ops", "catalog.py") in imports
    assert [each for each in imports if LAYERS.index(each[1]) < LAYERS.index(each[0])] == []


def test_the_engine_and_what_lies_below_know_no_protocol_and_batching_no_event_loop():
    for path in PACKAGE.rglob("*.py"):
        if layer_of(path) in ("engine", "ops", "batching"):
            assert "_pb2" not in path.read_text(), path
        if layer_of(path) == "batching":
            assert "import asyncio" not in path.read_text(), path


def test_few_modules_lie_loose_and_the_architecture_page_names_every_part():
    assert len(list(PACKAGE.glob("*.py"))) <= 5
    page = (ROOT / "docs" / "architecture.md").read_text()
    parts = {layer_of(path) for path in PACKAGE.rglob("*.py")} | {path.stem for path in PACKAGE.glob("engine/*.py")}
    assert [part for part in parts if f"`{part}" not in page and not part.startswith("__")] == []
