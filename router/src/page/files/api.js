// Calls to the router. Paths are relative, so the page also works behind a proxy that adds a prefix.

import { currentKey } from "./key.js";

const STATUS_DEADLINE_MS = 5000;

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

async function call(path, options) {
  const key = currentKey();
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refusal(response.status, body?.error?.message ?? `the server answered ${response.status}`);
}

export async function fetchStatus() {
  return (await call("status", { signal: AbortSignal.timeout(STATUS_DEADLINE_MS) })).json();
}

/** Yields the chunks of a streamed chat completion. */
export async function* streamChat(model, messages, signal) {
  const options = { stream: true, stream_options: { include_usage: true }, separate_reasoning: false };
  const body = JSON.stringify({ model, messages, ...options });
  const headers = { "Content-Type": "application/json" };
  const response = await call("v1/chat/completions", { method: "POST", headers, body, signal });
  for await (const line of lines(response.body)) {
    if (!line.startsWith("data:")) continue;
    const data = line.slice("data:".length).trim();
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new Error(chunk.error.message);
    yield chunk;
  }
  throw new Error("the connection ended before the answer did");
}

async function* lines(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const parts = (unfinished + read.value).split("\n");
    unfinished = parts.pop();
    yield* parts;
  }
}
