import os
from collections.abc import Iterator

import pytest

from serving import SMOLLM2, TINY, Server, serve

os.environ["no_proxy"] = ",".join(filter(None, [os.environ.get("no_proxy", os.environ.get("NO_PROXY")), "127.0.0.1"]))


@pytest.fixture(scope="session")
def smollm2() -> Iterator[Server]:
    """A real model, though one that was never taught to call tools or to think."""
    with serve(SMOLLM2, "--max-model-len", "2048") as server:
        yield server


@pytest.fixture(scope="session")
def puppet() -> Iterator[Server]:
    """A tiny Qwen3 with random weights, which says what `saying` tells it to."""
    with serve(TINY, "--load-format", "dummy", "--threads", "1") as server:
        yield server
