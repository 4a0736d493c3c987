"""Drives the server at argv[1] with the official client. Standard input holds the recorded answer."""

import json
import sys

import openai

recorded = json.load(sys.stdin)
# Strict validation checks every response against the client's own types.
client = openai.OpenAI(base_url=sys.argv[1], api_key="unused", max_retries=0, _strict_response_validation=True)
greedy = {"model": recorded["model"], "temperature": 0, "max_tokens": len(recorded["logprobs"])}


def check(text, logprobs):
    assert text == recorded["text"], text
    for found, expected in zip(logprobs, recorded["logprobs"], strict=True):
        assert abs(found - expected) <= 1e-3, (found, expected)


def check_models():
    assert [model.id for model in client.models.list()] == [recorded["model"]]
    assert client.models.retrieve(recorded["model"]).id == recorded["model"]


def check_chat():
    request = greedy | {"messages": recorded["messages"], "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**request)
    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot
    for reply in whole, streamed:
        (choice,) = reply.choices
        check(choice.message.content, [token.logprob for token in choice.logprobs.content])
        assert (choice.message.role, choice.finish_reason) == ("assistant", "length")
        assert reply.usage.completion_tokens == greedy["max_tokens"]
    assert streamed.usage.prompt_tokens_details.cached_tokens > 0

    # An answer goes back into the conversation as the client returned it.
    turns = [*recorded["messages"], whole.choices[0].message, {"role": "user", "content": "Go on"}]
    assert client.chat.completions.create(**greedy, messages=turns).usage.prompt_tokens > whole.usage.prompt_tokens


def check_completions():
    request = greedy | {"prompt": recorded["prompt"], "logprobs": 1}
    (choice,) = client.completions.create(**request).choices
    check(choice.text, choice.logprobs.token_logprobs)

    # The client's type for a chunk forbids the null `finish_reason` that OpenAI itself streams.
    lenient = openai.OpenAI(base_url=sys.argv[1], api_key="unused", max_retries=0)
    pieces = [chunk.choices[0] for chunk in lenient.completions.create(**request, stream=True)]
    logprobs = [logprob for piece in pieces if piece.logprobs for logprob in piece.logprobs.token_logprobs]
    check("".join(piece.text for piece in pieces), logprobs)


def check_error(kind, cause, **changes):
    try:
        client.chat.completions.create(**greedy | changes, messages=recorded["messages"])
    except kind as error:
        assert cause in error.message, error.message
    else:
        raise AssertionError(f"{changes} was accepted")


check_models()
check_chat()
check_completions()
check_error(openai.BadRequestError, "top_p", top_p=7)
check_error(openai.BadRequestError, "top_k", extra_body={"top_k": -7}, stream=True)
check_error(openai.NotFoundError, "other", model="other")
print("ok")
