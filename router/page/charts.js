// The three live charts. Each is an SVG stretched over its card, with its labels in HTML.

import { count, duration, el, percent, show } from "./dom.js";

const SPAN_SECONDS = 180;
const SHORTEST_SPAN_SECONDS = 30;
const HEIGHT = 100;

const CHARTS = [
  {
    title: "Throughput, tokens a second",
    format: count,
    floor: 10,
    ownScales: true, // a burst of prefill would flatten the output
    series: [["output_rate", "output", "one"], ["prefill_rate", "prefill", "two"]],
  },
  {
    title: "Time to first token",
    format: duration,
    floor: 0.05,
    series: [["first_token_p50", "median", "one"], ["first_token_p90", "90th percentile", "two"]],
  },
  {
    title: "Cache hit rate",
    format: percent,
    floor: 1,
    series: [["hit_rate", "of prompt tokens reused", "one"]],
  },
];

export function showCharts(history) {
  const shown = history.filter((point) => history.at(-1).time - point.time <= SPAN_SECONDS);
  show("charts", CHARTS.map((chart) => card(chart, shown)));
}

function card({ title, format, floor, ownScales, series }, history) {
  const last = history.at(-1);
  const lived = last ? last.time - history[0].time : 0;
  const span = Math.max(SHORTEST_SPAN_SECONDS, lived);
  const ownTop = ([key]) => roundUp(Math.max(floor, ...history.map((point) => point[key])));
  const topOf = (key) => (ownScales ? ownTop([key]) : Math.max(...series.map(ownTop)));
  const plot = svg("svg", { viewBox: `0 0 ${span} ${HEIGHT}`, preserveAspectRatio: "none" });
  plot.setAttribute("aria-hidden", "true");
  for (const [key, , colour] of [...series].reverse()) {
    const top = topOf(key);
    for (const run of runs(history, key)) {
      const points = run.map((p) => [span - (last.time - p.time), HEIGHT * (1 - p[key] / top)]);
      const line = `M${points.join("L")}l0,0`; // the last step draws a lone point as a dot
      if (colour === "one") {
        plot.append(svg("path", { class: "area", d: `${line}V${HEIGHT}H${points[0][0]}Z` }));
      }
      plot.append(svg("path", { class: `line ${colour}`, d: line }));
    }
  }
  const readings = series.map(([key, label, colour]) =>
    el(`span.reading.${colour}`, el("b", last?.[key] == null ? "–" : format(last[key])), label));
  return el("section.chart",
    el("h2", title),
    el("div.readings", readings),
    el("div.axis", series.slice(0, ownScales ? series.length : 1).map(([key, label]) =>
      el("span", format(topOf(key)), ownScales ? ` ${label}` : ""))),
    el("div.plot", plot),
    el("div.axis", el("span", `${Math.round(span)} s ago`), el("span", "now")));
}

/** The stretches of points that have a value. */
function runs(history, key) {
  const found = [[]];
  for (const point of history) {
    if (point[key] === null) found.push([]);
    else found.at(-1).push(point);
  }
  return found.filter((run) => run.length);
}

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 3, 5, 10].find((step) => step * unit >= value);
}

function svg(tag, attributes) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}
