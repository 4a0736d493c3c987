// Throughput over the last minutes.

import { byId, html, number, show, svg } from "./dom.js";

const HEIGHT = 100;
const LEAST_SECONDS = 60;

export function drawChart({ output_tokens_per_second: rates }) {
  const seconds = Math.max(LEAST_SECONDS, rates.length);
  const span = seconds % 60 ? `${seconds} s` : `${seconds / 60} min`;
  const width = seconds - 1;
  const peak = Math.max(0, ...rates);
  const top = roundedUp(Math.max(peak, 10));
  const start = seconds - rates.length;
  const points = rates.map((rate, index) => `${start + index},${HEIGHT * (1 - rate / top)}`).join(" ");
  const label = `At most ${number(peak)} tokens a second in the last ${span}`;
  const plot = svg(
    "svg",
    { viewBox: `0 0 ${width} ${HEIGHT}`, preserveAspectRatio: "none", role: "img", "aria-label": label },
    svg("path", { class: "grid", d: [0, HEIGHT / 2, HEIGHT].map((y) => `M0 ${y}H${width}`).join("") }),
    svg("polygon", { points: `${start},${HEIGHT} ${points} ${width},${HEIGHT}` }),
    svg("polyline", { points }),
  );
  const axis = (name, labels) => html(`div.axis.${name}.muted`, labels.map((text) => html("span", text)));
  show(byId("chart"), axis("rates", [top, top / 2, 0].map(number)), plot, axis("times", [`${span} ago`, "now"]));
}

function roundedUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 3, 4, 6, 8, 10].find((step) => step * unit >= value);
}
