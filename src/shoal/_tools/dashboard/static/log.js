// What tasks, actors and jobs have printed, as a part of a page.

import { h } from "./dom.js";
import { dateTime } from "./format.js";
import { empty } from "./parts.js";
import { href } from "./url.js";

export function log(pieces, withSources) {
  if (!pieces.length) return empty("Nothing has been printed", "What tasks and actors print appears here.");
  const source = (piece) => piece.source || `pid ${piece.pid}`;
  const widest = Math.min(28, Math.max(...pieces.map((piece) => source(piece).length)));
  return h("pre.block.log", { "data-follow": true }, pieces.map((piece) => [
    withSources && h("span.soft", `${dateTime(piece.time * 1000)} `,
      h("a", { href: piece.task_id && href("task", { id: piece.task_id }) }, source(piece)),
      " ".repeat(Math.max(0, widest - source(piece).length) + 2)),
    h(piece.stream === "stderr" ? "span.toned.warn" : "span",
      piece.text.replace(/\x1b\[[0-9;?]*[A-Za-z]/g, "").replace(/\n?$/, "\n")),
  ]));
}
