"""Options of the accuracy suite, and the table of figures that ends its output."""

import json
from pathlib import Path

import pytest

DENSE_FAMILIES = {"llama", "mistral", "qwen2", "qwen3"}
ROWS = pytest.StashKey[list[str]]()


def pytest_addoption(parser):
    parser.addoption("--device", default="cuda:0", help="where both engines run: cuda:N, or cpu for small shapes")
    parser.addoption(
        "--shapes",
        type=Path,
        default=Path(__file__).parents[2] / "bench" / "shapes",
        help="a folder of folders that each hold a config.json",
    )


def pytest_generate_tests(metafunc):
    folder = metafunc.config.getoption("shapes")
    configs = {path.parent.name: json.loads(path.read_text()) for path in sorted(folder.glob("*/config.json"))}
    dense = {name: config for name, config in configs.items() if config["model_type"] in DENSE_FAMILIES}
    if not dense:
        raise pytest.UsageError(f"{folder} holds no dense shape")
    metafunc.parametrize("shape", dense.values(), ids=list(dense), indirect=True)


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
