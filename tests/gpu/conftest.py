"""Options of the accuracy suite, and the table of figures that ends its output."""

import json
from pathlib import Path

import pytest

SHAPES = [Path(__file__).parents[2] / "bench" / "shapes", Path(__file__).parent / "shapes"]
ROWS = pytest.StashKey[list[str]]()


def pytest_addoption(parser):
    parser.addoption("--device", default="cuda:0", help="where both engines run: cuda:N, or cpu for small shapes")
    parser.addoption("--shapes", type=Path, help="another folder of folders that each hold a config.json")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "tower: runs only for the shapes that have a vision tower")


def pytest_collection_modifyitems(items: list[pytest.Function]) -> None:
    def applies(item: pytest.Function) -> bool:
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


@pytest.fixture
def table(request):
    return request.config.stash.setdefault(ROWS, [])


def pytest_terminal_summary(terminalreporter, config):
    if ROWS in config.stash:
        terminalreporter.section("error of the top-5 logprobs against float32: Flotilla / transformers in bfloat16")
        terminalreporter.line("| Case | Positions | Median | 99th percentile | Maximum | Same greedy token |")
        terminalreporter.line("| --- | --- | --- | --- | --- | --- |")
        for row in config.stash[ROWS]:
            terminalreporter.line(row)
    for report in terminalreporter.getreports("passed"):
        for _, figure in report.user_properties:
            terminalreporter.line(f"{report.head_line}: {figure}")
