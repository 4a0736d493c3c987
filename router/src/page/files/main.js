// Asks for the cluster's status each second, and hands it to each part of the page.

import { fetchStatus } from "./api.js";
import { drawChart } from "./chart.js";
import { offerModels } from "./chat.js";
import { badge, byId, show } from "./dom.js";
import { askForKey } from "./key.js";
import { drawModels } from "./models.js";
import { drawSummary } from "./summary.js";
import { drawSpareWorkers } from "./workers.js";

const PARTS = [drawSummary, drawChart, drawModels, drawSpareWorkers, offerModels];
const INTERVAL_MS = 1000;
const main = document.querySelector("main");

function draw(status) {
  show(byId("cluster-name"), `cluster ${status.cluster}`);
  show(byId("connection"), standing(status));
  main.hidden = false;
  main.classList.remove("stale");
  PARTS.forEach((part) => part(status));
}

function standing(status) {
  if (!status.store_connected) return badge("waiting", "etcd does not answer");
  return status.leader ? badge("live") : badge("waiting", "no coordinator leads");
}

async function refresh() {
  let status;
  try {
    status = await fetchStatus();
  } catch (error) {
    if (error.status === 401) {
      main.hidden = true;
      show(byId("connection"));
      await askForKey();
      return refresh();
    }
    show(byId("connection"), badge("offline", "the router does not answer"));
    main.classList.add("stale");
    return;
  }
  draw(status);
}

async function poll() {
  try {
    await refresh();
  } finally {
    // A hidden tab gets no frames, and so asks for nothing.
    setTimeout(() => requestAnimationFrame(poll), INTERVAL_MS);
  }
}

poll();
