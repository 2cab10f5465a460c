// Line charts over time, drawn as SVG. Where nothing was measured, nothing is drawn.

import { h, svg } from "./dom.js";
import { clock, compact, dateTime } from "./format.js";
import { card } from "./parts.js";

const SHORTEST_SPAN_S = 60;
const LONGEST_STEP_S = 7; // Samples that lie further apart have a gap between them.
const ROUND_FACTORS = [1, 2, 3, 4, 6, 8, 10]; // Their halves are round too.

/**
 * Each of the series is {name, tone, values}, with a value or null for each of the times.
 * The axes reach to the time `end`, and to `top` or else to a number that is round in `base`.
 */
export function chart(title, times, series, { end, top, format = compact, base = 10 }) {
  const start = Math.min(times[0], end - SHORTEST_SPAN_S);
  const least = base === 10 ? 2 : base ** 2;
  const highest = top ?? roundUp(Math.max(least, ...series.flatMap((each) => each.values)), base);
  const x = (time) => ((time - start) / (end - start)) * 100;
  const y = (value) => 100 - Math.min(1, value / highest) * 100;

  function readings(time) {
    const index = nearestIndex(times, time);
    return series.map(({ values }) => (values[index] == null ? "no data" : format(values[index])));
  }
  function showReadings(plot, time, cursorPath) {
    const texts = readings(time);
    const fields = plot.closest(".card").querySelectorAll(".legend b");
    fields.forEach((field, index) => (field.textContent = texts[index]));
    plot.querySelector(".cursor").setAttribute("d", cursorPath);
  }
  function onpointermove({ currentTarget: plot, clientX }) {
    const box = plot.getBoundingClientRect();
    const time = start + ((clientX - box.left) / box.width) * (end - start);
    showReadings(plot, time, `M${x(time)},0V100`);
  }
  const onpointerleave = (event) => showReadings(event.currentTarget, end, "");

  const frame = { viewBox: "0 0 100 100", preserveAspectRatio: "none" };
  const plot = svg(
    "svg",
    { ...frame, role: "img", "aria-label": title, onpointermove, onpointerleave },
    svg("path", { class: "rule", d: "M0,0H100M0,50H100M0,100H100" }),
    series.map(({ tone, values }) => svg("g", { class: tone }, curve(stretches(times, values), x, y))),
    svg("path", { class: "cursor" }),
  );
  const latest = readings(end);
  const legend = series.map(({ name, tone }, index) =>
    h("span.legend", h(`i.swatch.${tone}`), name, h("b", latest[index])),
  );
  const yAxis = h(".y", [1, 0.5, 0].map((part) => h("span", format(highest * part))));
  const xAxis = h(".x", h("span", clock(start * 1000)), h("span", dateTime(end * 1000)));
  return card(title, legend, h(".chart", yAxis, plot, xAxis));
}

/** By how much a counter grew in a second. It is unknown across a gap, or if the counter fell. */
export function rates(times, counts) {
  return counts.map((count, index) => {
    const seconds = times[index] - times[index - 1];
    const isKnown = index > 0 && seconds <= LONGEST_STEP_S && count >= counts[index - 1];
    return isKnown ? (count - counts[index - 1]) / seconds : null;
  });
}

function roundUp(value, base) {
  const unit = base ** Math.floor(Math.log(value) / Math.log(base));
  const power = 10 ** Math.floor(Math.log10(value / unit));
  return unit * power * ROUND_FACTORS.find((factor) => factor * power * unit >= value);
}

/** -1 if the time lies in a gap. */
function nearestIndex(times, time) {
  const distances = times.map((each) => Math.abs(each - time));
  const least = Math.min(...distances);
  return least <= LONGEST_STEP_S ? distances.indexOf(least) : -1;
}

/** The unbroken runs of points, each as {time, value}. */
function stretches(times, values) {
  const runs = [];
  values.forEach((value, index) => {
    if (value == null) return;
    const goesOn = values[index - 1] != null && times[index] - times[index - 1] <= LONGEST_STEP_S;
    if (!goesOn) runs.push([]);
    runs.at(-1).push({ time: times[index], value });
  });
  return runs;
}

function curve(runs, x, y) {
  let line = "";
  let area = "";
  for (const run of runs) {
    const points = run.map(({ time, value }) => `${x(time)},${y(value)}`);
    line += `M${points[0]}L${points.join("L")}`; // A lone point is drawn as a dot.
    area += `M${x(run[0].time)},100L${points.join("L")}V100Z`;
  }
  return [svg("path", { class: "area", d: area }), svg("path", { class: "line", d: line })];
}
