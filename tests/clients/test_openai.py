"""The `openai` SDK. It checks every response against its own types."""

import json
import math
from typing import Any, Literal

import openai
import pydantic
import pytest

from serving import Server

QUESTION: Any = [{"role": "user", "content": "What is the capital of France?"}]
TWO_CALLS = "<think>\nTwo cities.\n</think>\n\nLet me look.\n" + "\n".join(
    f'<tool_call>\n{{"name": "Weather", "arguments": {{"city": "{city}", "metric": true}}}}\n</tool_call>'
    for city in ("Paris", "Oslo")
)


class Weather(pydantic.BaseModel):
    """The weather in a city."""

    city: Literal["Paris", "Oslo"]
    metric: bool


BOTH = [Weather(city="Paris", metric=True), Weather(city="Oslo", metric=True)]
TOOLS: Any = [openai.pydantic_function_tool(Weather)]
# A strict tool brings a grammar, which forced tokens cannot have.
LOOSE: Any = {"name": "Weather", "parameters": Weather.model_json_schema()}


def connect(server: Server) -> openai.OpenAI:
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0, _strict_response_validation=True)


def greedy(server: Server) -> Any:
    return {"model": server.model, "temperature": 0}


def test_chat(smollm2: Server) -> None:
    chat, request = connect(smollm2).chat.completions, greedy(smollm2) | {"messages": QUESTION, "max_tokens": 16}
    answer = chat.create(**request).choices[0].message.content
    assert "Paris" in answer
    assert "".join(chunk.choices[0].delta.content for chunk in chat.create(**request, stream=True)) == answer


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "Weather"}}])
def test_a_call_is_enforced(smollm2: Server, choice: Any) -> None:
    request = greedy(smollm2) | {"messages": QUESTION, "tools": TOOLS, "tool_choice": choice, "max_tokens": 100}
    with connect(smollm2).chat.completions.stream(**request, parallel_tool_calls=choice != "required") as stream:
        (answer,) = stream.get_final_completion().choices
    (call,) = answer.message.tool_calls or []
    assert isinstance(call.function.parsed_arguments, Weather)
    assert (answer.finish_reason, answer.message.content) == ("tool_calls", None)


def test_reasoning_and_parallel_calls(puppet: Server) -> None:
    chat = connect(puppet).chat.completions
    request = greedy(puppet) | {"messages": QUESTION, "tools": [{"type": "function", "function": LOOSE}]}
    whole = chat.create(**request, extra_body=puppet.saying(TWO_CALLS))
    with chat.stream(**request, extra_body=puppet.saying(TWO_CALLS)) as stream:
        streamed: Any = stream.get_final_completion()
    for message in whole.choices[0].message, streamed.choices[0].message:
        assert (message.reasoning_content, message.reasoning) == ("Two cities.", "Two cities.")
        assert message.content == "Let me look."
        assert [Weather(**json.loads(call.function.arguments)) for call in message.tool_calls] == BOTH
        results = [{"role": "tool", "tool_call_id": call.id, "content": "Rain"} for call in message.tool_calls]
        last = chat.create(**request | {"messages": [*QUESTION, message, *results]}, extra_body=puppet.saying("Wet."))
        assert (last.choices[0].message.content, last.choices[0].finish_reason) == ("Wet.", "stop")


def test_parse(smollm2: Server) -> None:
    reply = connect(smollm2).chat.completions.parse(**greedy(smollm2), messages=QUESTION, response_format=Weather)
    assert isinstance(reply.choices[0].message.parsed, Weather)


def test_responses(smollm2: Server) -> None:
    responses, request = connect(smollm2).responses, greedy(smollm2) | {"input": QUESTION[0]["content"]}
    whole = responses.create(**request, max_output_tokens=16, include=["message.output_text.logprobs"])
    assert "Paris" in whole.output_text
    with responses.stream(**request, max_output_tokens=64, text_format=Weather) as stream:
        pieces = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert stream.get_final_response().output_parsed == Weather.model_validate_json("".join(pieces))
    (call,) = responses.parse(**request, tools=TOOLS, tool_choice={"type": "function", "name": "Weather"}).output
    assert call.type == "function_call" and isinstance(call.parsed_arguments, Weather)


def test_responses_with_reasoning_and_calls(puppet: Server) -> None:
    responses, request = connect(puppet).responses, greedy(puppet) | {"tools": [{"type": "function", **LOOSE}]}
    with responses.stream(**request, input=QUESTION, extra_body=puppet.saying(TWO_CALLS)) as stream:
        response: Any = stream.get_final_response()
    thought, message, *calls = response.output
    assert (thought.content[0].text, message.content[0].text) == ("Two cities.", "Let me look.")
    assert [Weather(**json.loads(call.arguments)) for call in calls] == BOTH
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Rain"} for call in calls]
    last = responses.create(**request, input=[*QUESTION, *response.output, *results], extra_body=puppet.saying("Wet."))
    assert last.output_text == "Wet." and last.usage.input_tokens > response.usage.input_tokens


def test_embeddings(smollm2: Server) -> None:
    embeddings, texts = connect(smollm2).embeddings, ["A cat", "A ship"]
    floats = embeddings.create(model=smollm2.model, input=texts, encoding_format="float").data
    # By default the SDK asks for base64, which its strict types do not expect.
    usual = openai.OpenAI(base_url=f"{smollm2.url}/v1", api_key="unused").embeddings
    for packed, plain in zip(usual.create(model=smollm2.model, input=texts).data, floats, strict=True):
        assert packed.embedding == pytest.approx(plain.embedding, abs=1e-5)
        assert math.hypot(*plain.embedding) == pytest.approx(1, abs=1e-4)
    assert floats[0].embedding != floats[1].embedding
