// The overview's line charts, drawn as SVG.

import { h, svg } from "./dom.js";
import { clock, compact } from "./format.js";
import { card } from "./parts.js";

const SHORTEST_SPAN_S = 60;

/** The next value whose half is a round number too. */
function roundUp(value, base) {
  const unit = base ** Math.floor(Math.log(value) / Math.log(base));
  const power = 10 ** Math.floor(Math.log10(value / unit));
  return unit * power * [1, 2, 3, 4, 6, 8, 10].find((step) => step * power * unit >= value);
}

/** Each of the series is {name, tone, values}, with a value for each of the times. */
export function chart(title, times, series, { format = compact, top, base = 10 } = {}) {
  const end = times.at(-1);
  const start = Math.min(times[0], end - SHORTEST_SPAN_S);
  const highest = top ?? roundUp(Math.max(base === 10 ? 2 : 2 ** 20, ...series.flatMap((each) => each.values)), base);
  const x = (time) => ((time - start) / (end - start)) * 100;
  const shapes = series.map(({ tone, values }) => {
    const line = `M${values.map((value, i) => `${x(times[i])},${100 - Math.min(1, value / highest) * 100}`).join("L")}`;
    return svg("g", { class: tone },
      svg("path", { class: "area", d: `${line}V100H${x(times[0])}Z` }), svg("path", { class: "line", d: line }));
  });
  const readings = series.map(() => h("b"));
  const cursor = svg("path", { class: "cursor" });
  const show = (index) => series.forEach(({ values }, i) => (readings[i].textContent = format(values.at(index))));
  const plot = svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": title },
    svg("path", { class: "rule", d: "M0,0H100M0,50H100M0,100H100" }), shapes, cursor);
  plot.onpointermove = (event) => {
    const box = event.currentTarget.getBoundingClientRect();
    const index = times.findIndex((time) => x(time) >= ((event.clientX - box.left) / box.width) * 100);
    cursor.setAttribute("d", `M${x(times.at(index))},0V100`);
    show(index);
  };
  plot.onpointerleave = () => {
    cursor.removeAttribute("d");
    show(-1);
  };
  show(-1);
  return card(title, series.map(({ name, tone }, i) => h("span.legend", h(`i.swatch.${tone}`), name, readings[i])),
    h(".chart", h(".y", [1, 0.5, 0].map((part) => h("span", format(highest * part)))), plot,
      h(".x", [start, (start + end) / 2, end].map((time) => h("span", clock(time * 1000))))));
}
