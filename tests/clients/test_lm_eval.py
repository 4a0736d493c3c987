"""`lm-eval`'s `local-completions` against its `hf` back end, on tasks of our own."""

import json
from pathlib import Path
from typing import Any

import lm_eval
from lm_eval.tasks import TaskManager

from serving import Server

# Of a whole continuation's log-likelihood, both sides computing in float32.
TOLERANCE = 1e-3
QUESTIONS = [
    ("The capital of France is", ["Paris", "Oslo", "a kind of soup"]),
    ("At sea level, water boils at", ["100 degrees Celsius", "12 degrees Celsius", "noon"]),
    ("A group of small ships is called a", ["flotilla", "herd", "naïve café"]),
    ("def add(a, b):\n    return", ["a + b", "a - b", "None\n\n"]),
    ("The opposite of hot is", ["cold", "warm", "冷たい 🧊"]),
    ("Two, four, six,", ["eight", "seven", "two"]),
]


def write_tasks(folder: Path) -> list[str]:
    data = folder / "questions.jsonl"
    data.write_text("".join(json.dumps({"text": text, "choices": choices}) + "\n" for text, choices in QUESTIONS))
    source = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
    shared = {"dataset_path": "json", "dataset_kwargs": source, "test_split": "test", "doc_to_text": "{{text}}"}
    tasks: dict[str, dict[str, Any]] = {
        "choosing": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0},
        "writing": {
            "output_type": "generate_until",
            "doc_to_target": " {{choices[0]}}",
            "generation_kwargs": {"until": [".", "\n"], "max_gen_toks": 8, "do_sample": False},
        },
    }
    for name, task in tasks.items():
        # JSON is YAML.
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, **shared, **task}))
    return list(tasks)


def test_both_back_ends_agree(smollm2: Server, tmp_path: Path) -> None:
    names = write_tasks(tmp_path)

    def answers(model: str, arguments: str) -> list[list[Any]]:
        manager = TaskManager(include_path=str(tmp_path), include_defaults=False)
        run = lm_eval.simple_evaluate(model, arguments, tasks=list(names), task_manager=manager, device="cpu")
        return [[answer for sample in run["samples"][name] for answer in sample["filtered_resps"]] for name in names]

    scores, texts = answers("local-completions", f"model={smollm2.model},base_url={smollm2.url}/v1/completions")
    hf_scores, hf_texts = answers("hf", f"pretrained={smollm2.model},dtype=float32")
    errors = [abs(ours[0] - theirs[0]) for ours, theirs in zip(scores, hf_scores, strict=True)]
    print(f"{len(errors)} log-likelihoods, which differ by at most {max(errors):.1e}")
    assert len(errors) == 3 * len(QUESTIONS) and max(errors) < TOLERANCE
    assert [is_greedy for _, is_greedy in scores] == [is_greedy for _, is_greedy in hf_scores]
    assert texts == hf_texts
