// A worker as it appears anywhere, and the list of those that hold no layers.

import { badge, byId, html, number, show } from "./dom.js";

const GIB = 2 ** 30;

/** `record` is missing for a worker that has left the cluster. */
export function workerChip(id, record, phase) {
  return html(
    "li.worker",
    html("strong", id),
    phase,
    record && record.state !== "assigned" && badge(record.state),
    record && html("span.muted", `${record.host} · ${record.device} · ${number(record.memory_bytes / GIB)} GiB`),
    record?.error && html("span.error", record.error),
  );
}

export function drawSpareWorkers({ workers }) {
  const spare = workers.filter((worker) => !worker.replica);
  const list = html("ul.workers", spare.map((worker) => workerChip(worker.id, worker)));
  byId("workers").hidden = !spare.length;
  show(byId("workers"), html("h2", "Workers with no layers"), list);
}
