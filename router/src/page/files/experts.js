// A replica's experts: how they are split, and how busy each expert rank is, layer by layer.

import { badge, counted, html, styled } from "./dom.js";

/** A load of this many times the mean gets the full colour. */
const FULL_LOAD = 2;

export function expertSummary({ experts, ep, attention_groups: groups }) {
  if (!experts) return null;
  const facts = [
    `${counted(experts.per_layer, "expert")} a layer`,
    experts.redundant > 0 && `${experts.redundant} redundant`,
    ep > 1 && `ep ${ep}`,
    groups > 1 && `${groups} attention groups`,
    ep > 1 && experts.imbalance != null && `busiest rank at ${experts.imbalance.toFixed(2)} times the mean`,
  ];
  return html(
    "p.experts.muted",
    facts.filter(Boolean).join(" · "),
    experts.pinned && badge("pinned"),
    experts.moving_layers > 0 && badge("moving", `moving ${counted(experts.moving_layers, "layer")}`),
    experts.refused && html("span.error", `A placement was refused: ${experts.refused}`),
  );
}

/** A row for each expert rank, with a cell under each of the stage's layers. */
export function expertLoads({ experts, ep }, [first, end]) {
  if (!experts || ep < 2) return null;
  const loads = new Map(experts.layers.map(({ layer, rank_loads: ranks }) => [layer, ranks]));
  const cell = (rank, layer) => {
    const [load, element] = [loads.get(layer)?.[rank], html("i")];
    if (load != null) element.title = `Layer ${layer}, expert rank ${rank}: ${load.toFixed(2)} times the mean`;
    return styled(element, { load: Math.min(1, (load ?? 0) / FULL_LOAD).toFixed(2) });
  };
  const row = (rank) => html("div.loads", Array.from({ length: end - first }, (_, index) => cell(rank, first + index)));
  return Array.from({ length: ep }, (_, rank) => row(rank));
}
