// The timeline's page. `tracks.js` draws it.

import { combined, get } from "../api.js";
import { embed, h } from "../dom.js";
import { checkBox, filterBar, jobFilter, nodeFilter } from "../filters.js";
import { counted } from "../format.js";
import { card, empty } from "../parts.js";
import { OUTCOME_COLOURS, Tracks } from "../tracks.js";
import { queryString } from "../url.js";

const NAMES_IN_LEGEND = 10;

// The panel is built once, so that the canvas keeps its zoom.
const tracks = new Tracks(showCaption);
const caption = h("span.soft.grow");
const legend = h(".row");
const download = h("a.button", { download: "trace.json" }, "Download for Perfetto");
const toolbar = h(
  ".row",
  caption,
  h("button", { onclick: () => tracks.zoom(0.5) }, "Zoom in"),
  h("button", { onclick: () => tracks.zoom(2) }, "Zoom out"),
  h("button", { onclick: () => tracks.showAll() }, "Show all"),
  download,
);
const panel = card("", null, toolbar, legend, tracks.canvas, tracks.tip);

export const timeline = {
  title: "Timeline",
  subtitle: "What each worker ran. Scroll to zoom, drag to move, and click a task to open it.",
  icon: "M2 3.5h7M5 8h9M3.5 12.5h6",
  refreshMs: 5000,
  load: (params) => combined(get("timeline", params), get("choices")),
  render(data, params) {
    const { choices } = data;
    const filters = filterBar(jobFilter(choices), nodeFilter(choices), checkBox("Internal", "internal"));
    if (!data.tracks.length) return [filters, card("", null, noTracks(data, params))];
    tracks.show(data);
    download.href = `trace.json${queryString(params)}`;
    const names = data.names.slice(0, NAMES_IN_LEGEND).map((name) => [name, tracks.colourOf(name)]);
    legend.replaceChildren(...[...names, ...Object.entries(OUTCOME_COLOURS)].map(legendEntry));
    return [filters, embed(panel)];
  },
};

function showCaption(count, span, start) {
  caption.textContent = `${counted(count, "task")} in ${span}, from ${start}`;
}

function legendEntry([title, colour]) {
  return h("span.legend", h("i.swatch", { style: { background: colour } }), title);
}

function noTracks({ notices }, params) {
  if (params.job || params.node) return empty("No task matches", "Change the filter.");
  if (notices.length) return empty("There is nothing to draw", "The notice above says what is missing.");
  return empty("No task has run yet", "Each worker gets a row here.", "shoal run app.py");
}
