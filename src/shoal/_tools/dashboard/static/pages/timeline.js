// The timeline's page. `tracks.js` draws it.

import { get } from "../api.js";
import { embed, h } from "../dom.js";
import { counted } from "../format.js";
import { card, empty } from "../parts.js";
import { Tracks } from "../tracks.js";

const tracks = new Tracks();
const caption = h("span.soft.grow");
const legend = h(".row");
const panel = card("", null,
  h(".row", caption,
    h("button", { onclick: () => tracks.zoom(0.5) }, "Zoom in"),
    h("button", { onclick: () => tracks.zoom(2) }, "Zoom out"),
    h("button", { onclick: () => tracks.showAll() }, "Show all"),
    h("a.button", { href: "trace.json", download: "trace.json" }, "Download for Perfetto")),
  legend, tracks.canvas, tracks.tip);
tracks.onchange = (count, span) => (caption.textContent = `${counted(count, "task")} in ${span}`);

export const timeline = {
  title: "Timeline",
  subtitle: "What each worker ran. Scroll to zoom, drag to move, and click a task to open it.",
  icon: "M2 3.5h7M5 8h9M3.5 12.5h6",
  refreshMs: 5000,
  load: () => get("timeline"),
  render(data) {
    if (!data.tracks.length) return card("", null, empty("No task has run yet", "Each worker gets a row here.", "shoal run app.py"));
    tracks.show(data);
    legend.replaceChildren(...[...data.names.slice(0, 10), null].map((name) =>
      h("span.legend", h("i.swatch", { style: { background: tracks.colourOf(name) } }), name ?? "Failed")));
    return embed(panel);
  },
};
