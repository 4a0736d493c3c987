// Each model, its replicas, and which worker holds which of their layers.

import { badge, byId, counted, html, percent, show, styled } from "./dom.js";
import { expertLoads, expertSummary } from "./experts.js";
import { workerChip } from "./workers.js";

const STAGE_COLOURS = 4;

export function drawModels({ models, replicas, workers }) {
  const workersById = new Map(workers.map((worker) => [worker.id, worker]));
  const card = (model) => modelCard(model, replicas.filter((replica) => replica.model === model.name), workersById);
  const none = html("p.card.muted", "There are no models yet. Add one with ", html("code", "flotilla model add"), ".");
  show(byId("models"), models.length ? models.map(card) : none);
}

function modelCard(model, replicas, workers) {
  const facts = [model.commit?.slice(0, 10), `pool ${model.pool}`, ...model.aliases.map((alias) => `also ${alias}`)];
  return html(
    "section.card.model",
    html("div.heading", html("h2", model.name), badge(model.state), factLine(facts)),
    model.error && html("p.error", model.error),
    replicas.map((replica) => replicaPicture(replica, workers)),
  );
}

function replicaPicture(replica, workers) {
  const facts = [
    `tp ${replica.tp} × pp ${replica.pp}`,
    `on ${replica.coordinator}`,
    replica.sequences != null && counted(replica.sequences, "sequence"),
    replica.kv_pages > 0 && `KV ${percent(replica.kv_pages_used, replica.kv_pages)}`,
  ];
  const stages = Array.from({ length: replica.pp }, (_, stage) => replica.ranks.filter((rank) => rank.stage === stage));
  return html(
    replica.state === "serving" ? "div.replica" : "div.replica.resting",
    html("div.heading", html("h3", replica.id), badge(replica.state), replica.cordoned && badge("cordoned"), factLine(facts)),
    html("div.stages", stages.filter((ranks) => ranks.length).map((ranks) => stagePicture(replica, ranks, workers))),
    replica.encoders.length > 0 && encoderList(replica, workers),
    expertSummary(replica),
    replica.error && html("p.error", replica.error),
  );
}

/** A cell for each layer, over the workers that share those layers. */
function stagePicture(replica, ranks, workers) {
  const { stage, layers: [first, end] } = ranks[0];
  const picture = html(
    "div.stage",
    html("div.layers", Array.from({ length: end - first }, () => html("i"))),
    expertLoads(replica, [first, end]),
    html("div.range", end - first === 1 ? `Layer ${first}` : `Layers ${first}–${end - 1}`),
    html("ul.workers", ranks.map((rank) => workerChip(rank.worker, workers.get(rank.worker), phaseBadge(rank)))),
  );
  return styled(picture, { layers: end - first, colour: `var(--stage-${stage % STAGE_COLOURS})` });
}

function encoderList({ encoders }, workers) {
  const chip = ({ worker, state }) => workerChip(worker, workers.get(worker), state !== "serving" && badge(state));
  const errors = encoders.map(({ error }) => error && html("p.error", error));
  return html("div.encoders", html("div.range", "Encoders"), html("ul.workers", encoders.map(chip)), errors);
}

function phaseBadge({ phase, done_bytes: done, total_bytes: total }) {
  if (total) return badge(phase, `${phase} ${percent(done, total)}`);
  return phase !== "serving" && badge(phase);
}

function factLine(facts) {
  return html("span.facts.muted", facts.filter(Boolean).join(" · "));
}
