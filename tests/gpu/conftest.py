"""Options and fixtures of the accuracy suite, and the table of figures that ends its output."""

import json
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from answers import Draw
from rule import Judge

SHAPES = [Path(__file__).parents[2] / "bench" / "shapes", Path(__file__).parent / "shapes"]
ROWS = pytest.StashKey[list[str]]()


def pytest_addoption(parser):
    parser.addoption("--device", default="cuda:0", help="where both engines run: cuda:N, or cpu for small shapes")
    parser.addoption("--shapes", type=Path, help="another folder of folders that each hold a config.json")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "tower: runs only for the shapes that have a vision tower")
    config.addinivalue_line("markers", "llama: runs only for the shapes of that family")


def pytest_collection_modifyitems(items: list[pytest.Function]) -> None:
    def applies(item: pytest.Function) -> bool:
        if item.get_closest_marker("llama"):
            return item.callspec.params["shape"]["model_type"] == "llama"
        return not item.get_closest_marker("tower") or "vision_config" in item.callspec.params["shape"]

    items[:] = filter(applies, items)


def pytest_generate_tests(metafunc):
    if "shape" not in metafunc.fixturenames:
        return
    given = metafunc.config.getoption("shapes")
    paths = sorted(path for folder in ([given] if given else SHAPES) for path in folder.glob("*/config.json"))
    if not paths:
        raise pytest.UsageError(f"{given} holds no shape")
    configs = [json.loads(path.read_text()) for path in paths]
    metafunc.parametrize("shape", configs, ids=[path.parent.name for path in paths], indirect=True)


@pytest.fixture(scope="module")
def shape(request):
    return request.param


@pytest.fixture(scope="module")
def reference(shape: dict[str, Any], pytestconfig: pytest.Config) -> Iterator[Any]:
    device = pytestconfig.getoption("device")
    torch = pytest.importorskip("torch")
    if device != "cpu" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    from reference import Reference

    with tempfile.TemporaryDirectory() as folder:
        yield Reference(shape, device, Path(folder))


@pytest.fixture
def draw(shape: dict[str, Any], request: pytest.FixtureRequest) -> Draw:
    """Draws tokens, differently in each test so that none finds its prompts in the prefix cache."""
    source = random.Random(request.node.name)
    # A picture's markers, which come among the last tokens, stand for themselves only beside one.
    markers = [shape[key] for key in shape if key.startswith(("image_", "video_", "vision_")) and key.endswith("_id")]
    tokens = range(min(markers) if markers else shape["vocab_size"])
    return lambda least, most: source.choices(tokens, k=source.randint(least, most))


@pytest.fixture
def judge(request: pytest.FixtureRequest) -> Judge:
    return Judge(request.node.name.removeprefix("test_"), request.config.stash.setdefault(ROWS, []))


def pytest_terminal_summary(terminalreporter, config):
    if ROWS in config.stash:
        terminalreporter.section("error of the top-5 logprobs against float32: Flotilla / transformers in bfloat16")
        columns = "Case | Positions | Median | 99th percentile | Maximum | Same greedy token | Median, wrong model"
        terminalreporter.line(f"| {columns} |")
        terminalreporter.line("| --- | --- | --- | --- | --- | --- | --- |")
        for row in config.stash[ROWS]:
            terminalreporter.line(row)
    for report in terminalreporter.getreports("passed") + terminalreporter.getreports("failed"):
        for _, figure in report.user_properties:
            terminalreporter.line(f"{report.head_line}: {figure}")
