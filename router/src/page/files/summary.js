// The whole cluster in a few figures.

import { byId, html, number, percent, show } from "./dom.js";

const SECONDS_AVERAGED = 3;

export function drawSummary({ replicas, workers, output_tokens_per_second: rates }) {
  const total = (field) => replicas.reduce((sum, replica) => sum + (replica[field] ?? 0), 0);
  const recent = rates.slice(-SECONDS_AVERAGED);
  const figures = {
    "Tokens/s": number(recent.reduce((sum, rate) => sum + rate / recent.length, 0)),
    Running: number(Math.max(0, total("sequences") - total("waiting"))),
    Waiting: number(total("waiting")),
    "KV in use": total("kv_pages") ? percent(total("kv_pages_used"), total("kv_pages")) : "–",
    Replicas: `${replicas.filter((replica) => replica.state === "serving").length} of ${replicas.length}`,
    Workers: number(workers.length),
  };
  const tile = ([name, value]) => html("div.card", html("dt.muted", name), html("dd", value));
  show(byId("summary"), Object.entries(figures).map(tile));
}
