"""Chat templates render as in `transformers`, byte for byte. FLOTILLA_TEST_TEMPLATES names a folder of more."""

import copy
import itertools
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
import pytest
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

from serving import ROOT, SMOLLM2, TINY, serve

Message = dict[str, Any]

FOLDERS = [ROOT / "router/templates/families", *map(Path, filter(None, [os.environ.get("FLOTILLA_TEST_TEMPLATES")]))]
SOURCES = [
    SMOLLM2,
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    *(it for at in FOLDERS for it in sorted(at.glob("*.jinja"))),
]
ARGUMENTS = {
    "city": "Mark1 Tromsø \"<&>'\n😀",
    "days": 3,
    "low": -0.5,
    "exact": True,
    "note": None,
    "tags": ["a", {"b": 1e-7}],
}
PROPERTIES = {
    "city": {"type": "string", "description": "Where, e.g. 'Århus'", "enum": ["a", "b"]},
    "days": {"type": ["integer", "null"], "minimum": 1, "default": None},
    "tags": {"type": "array", "items": {"type": "string"}},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["city"], "additionalProperties": False}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "The <weather> & more\n", "parameters": SCHEMA},
    },
    {
        "type": "function",
        "function": {"name": "now", "description": "", "parameters": {"type": "object", "properties": {}}},
    },
]


def say(role: str, content: str, **fields: Any) -> Message:
    return {"role": role, "content": content, **fields}


def call(number: int, name: str, arguments: dict[str, Any]) -> Message:
    return {"id": f"abcdefgh{number}", "type": "function", "function": {"name": name, "arguments": arguments}}


ASK, ANSWER = say("user", " Mark2: is it {{ cold }}?\r\n"), say("assistant", "Mark3 é\n")
CALL = say("assistant", "", tool_calls=[call(1, "weather", ARGUMENTS)])
RESULT = say("tool", '{"Mark4": "−3 °C"}', tool_call_id="abcdefgh1")
CONVERSATIONS = [
    [ASK],
    [say("system", " Mark5 \n"), ASK, ANSWER, say("user", "Mark6")],
    [say("developer", "Mark5"), ASK],
    [say("system", "Mark5"), ASK, CALL, RESULT],
    [ASK, CALL | {"reasoning_content": "\nHm.\n"}, RESULT, ANSWER, say("user", "Mark6")],
    [ASK, CALL | {"reasoning_content": "Hm."}, RESULT],
    [ASK, say("assistant", "<think>\nHm.\n</think>\n\nMark3"), say("user", "Mark6")],
    [
        ASK,
        ANSWER | {"tool_calls": [call(1, "weather", ARGUMENTS), call(2, "now", {})]},
        RESULT,
        say("tool", "Mark6", tool_call_id="abcdefgh2"),
    ],
    [ASK, CALL, say("function", "Mark4", name="weather", tool_call_id="abcdefgh1")],
]
VARIABLES: list[dict[str, Any]] = [{}, {"enable_thinking": False}, {"enable_thinking": True, "thinking": True}]


def as_sent(messages: list[Message]) -> list[Message]:
    messages = copy.deepcopy(messages)
    for function in (call["function"] for message in messages for call in message.get("tool_calls", [])):
        function["arguments"] = json.dumps(function["arguments"])
    return messages


def forms(messages: list[Message]) -> Iterator[list[Message]]:
    """The conversation, and then what docs/api.md says may stand for it where a template would lose something."""
    roles = {"developer": "system", "function": "tool"}
    for is_renamed, is_text, is_null in itertools.product([False, True], repeat=3):
        form = as_sent(messages) if is_text else copy.deepcopy(messages)
        for message in form:
            message["role"] = roles.get(message["role"], message["role"]) if is_renamed else message["role"]
            if is_null and "tool_calls" in message:
                message["content"] = message["content"] or None
        yield form


def reference(tokenizer: Any, messages: list[Message], **options: Any) -> str | None:
    """The first rendering that loses the fewest marks; None if the template refuses every form."""
    texts = []
    for form in forms(messages):
        try:
            texts.append(tokenizer.apply_chat_template(form, tokenize=False, add_generation_prompt=True, **options))
        except (jinja2.TemplateError, TypeError):
            continue
    return max(texts, key=lambda text: len(set(re.findall(r"Mark\d", text))), default=None)


def lay_out(source: str | Path, folder: Path) -> None:
    """A tiny model with a real model's tokenizer and template, or with a template's file."""
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(hf_hub_download(source, name) if isinstance(source, str) else TINY / name, folder / name)
    if isinstance(source, Path):
        shutil.copy(source, folder / "chat_template.jinja")
        config = json.loads((folder / "tokenizer_config.json").read_text())
        (folder / "tokenizer_config.json").write_text(json.dumps(config | {"bos_token": "<|endoftext|>"}))


@pytest.mark.parametrize("source", SOURCES, ids=lambda source: Path(source).name)
def test_rendering(source: str | Path, tmp_path: Path) -> None:
    lay_out(source, tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    config = json.loads((TINY / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"vocab_size": len(tokenizer)}))
    compared = set()
    with serve(tmp_path, "--load-format", "dummy", "--threads", "1") as server:
        for (number, messages), tools, variables in itertools.product(
            enumerate(CONVERSATIONS), [None, TOOLS], VARIABLES
        ):
            if (before := reference(tokenizer, messages, tools=tools, **variables)) is None:
                continue
            request = {"messages": as_sent(messages), "tools": tools, "chat_template_kwargs": variables}
            text = server.post("/detokenize", {"tokens": server.post("/tokenize", request)["tokens"]})["prompt"]
            # Templates print the date, which may have changed meanwhile.
            assert text == before or text == reference(tokenizer, messages, tools=tools, **variables), f"{number}"
            compared.add(number)
    print(f"{len(compared)} of {len(CONVERSATIONS)} conversations compared")
    is_ours = isinstance(source, str) or source.parent == FOLDERS[0]
    # One of ours refuses parallel calls, as Llama's does.
    assert len(compared) >= (len(CONVERSATIONS) - 1 if is_ours else 1)
