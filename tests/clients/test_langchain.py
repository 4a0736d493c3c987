"""LangChain's `ChatOpenAI`, over chats and over the Responses API."""

import functools
import operator
from typing import Any, Literal

import pydantic
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

from serving import Server


@tool
def weather(city: Literal["Paris", "Oslo"]) -> str:
    """The weather in a city."""
    return f"It is snowing in {city}."


class Verdict(pydantic.BaseModel):
    is_cold: bool


def connect(server: Server, **options: Any) -> Any:
    key = pydantic.SecretStr("unused")
    return ChatOpenAI(base_url=f"{server.url}/v1", api_key=key, model=server.model, temperature=0, **options)


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_a_tool_loop(smollm2: Server, use_responses_api: bool) -> None:
    model = connect(smollm2, use_responses_api=use_responses_api, max_tokens=48)
    messages: list[Any] = [HumanMessage("What is the weather in Oslo?")]
    turn = model.bind_tools([weather], tool_choice="any", parallel_tool_calls=False).invoke(messages)
    messages += [turn, *map(weather.invoke, turn.tool_calls)]
    assert [message.type for message in messages] == ["human", "ai", "tool"]
    answer = model.bind_tools([weather]).invoke(messages, stop=None if use_responses_api else ["."])
    assert "snow" in answer.text and not answer.tool_calls


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_streamed_calls_add_up(puppet: Server, use_responses_api: bool) -> None:
    cities = ["Paris", "Oslo"]
    calls = "".join(f'<tool_call>{{"name": "weather", "arguments": {{"city": "{it}"}}}}</tool_call>' for it in cities)
    model = connect(puppet, use_responses_api=use_responses_api, extra_body=puppet.saying(calls))
    turn = functools.reduce(operator.add, model.bind_tools([weather]).stream("Is it cold?"))
    assert [weather.invoke(call).content for call in turn.tool_calls] == [f"It is snowing in {it}." for it in cities]


def test_structured_output(smollm2: Server) -> None:
    assert isinstance(connect(smollm2, max_tokens=64).with_structured_output(Verdict).invoke("Is ice cold?"), Verdict)
