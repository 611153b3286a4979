"""The layout of docs/architecture.md."""

import ast
from importlib.util import resolve_name

import pytest
from kit import ROOT

LAYERS = ["cli", "demo", "trainer", "inspection", "report", "monitor", "stats", "rules", "observe", "findings", "words"]
PACKAGE = ROOT / "lightning_dataprof"


def imports_of(layer):
    for file in [*(PACKAGE / layer).rglob("*.py"), *PACKAGE.glob(f"{layer}.py")]:
        package = ".".join(file.relative_to(ROOT).parts[:-1])
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield resolve_name("." * node.level + (node.module or ""), package).split(".")
            elif isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    imported = list(imports_of(layer))
    ours = {parts[1] for parts in imported if parts[0] == "lightning_dataprof"}
    assert ours <= set(LAYERS[LAYERS.index(layer) :])
    if LAYERS.index(layer) > LAYERS.index("trainer"):
        assert not {"lightning", "pytorch_lightning", "jsonargparse"} & {parts[0] for parts in imported}
