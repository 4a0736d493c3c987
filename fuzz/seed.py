"""Writes the first inputs of each fuzz target into the folder given, from `seeds/` and the tests' fixtures."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

HERE = Path(__file__).parent
FIXTURES = HERE.parent / "tests/fixtures"
SENTENCE_TRANSFORMER = {
    "modules.json": [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}],
    "1_Pooling/config.json": {"pooling_mode_mean_tokens": True, "pooling_mode": "mean"},
}
TOOL_FORMATS = 8


def lines(name: str) -> list[bytes]:
    return (HERE / "seeds" / name).read_bytes().splitlines()


def configs() -> Iterator[bytes]:
    """Each config alone, where no mutation is wasted on another file, and then with the others."""
    for config in sorted(FIXTURES.rglob("config.json")):
        files = {path.name: json.loads(path.read_text()) for path in config.parent.glob("*config.json")}
        yield json.dumps({"config.json": files["config.json"]}).encode()
        yield json.dumps(files | SENTENCE_TRANSFORMER).encode()


def answers() -> Iterator[bytes]:
    """Two bytes choose the parsers and a cut."""
    for line in lines("answers.jsonl"):
        for choice in (*range(TOOL_FORMATS), *range(40, 40 + TOOL_FORMATS), *range(88, 88 + TOOL_FORMATS)):
            yield bytes([choice, 9]) + json.loads(line).encode()


def main() -> None:
    seeds = {
        "configs": list(configs()),
        "requests": lines("requests.jsonl") + [path.read_bytes() for path in (FIXTURES / "tensors").iterdir()],
        "stop_strings": ["EF,abab,é€\nDE,FG,aba,ab,é,€".encode()],
        "tool_calls": list(answers()),
    }
    for target, inputs in seeds.items():
        folder = Path(sys.argv[1]) / target
        folder.mkdir(parents=True, exist_ok=True)
        for number, content in enumerate(inputs):
            (folder / f"seed-{number}").write_bytes(content)


if __name__ == "__main__":
    main()
