// What tasks, actors and jobs have printed, as a part of a page. A page loads it with
// `loadLog({task: id})` (or actor, job, node or submission), and shows it with `logCard(data)`.
// The URL's `find`, `stream` and `log_page` say which lines are shown.

import { get } from "./api.js";
import { h } from "./dom.js";
import { filterBar, searchBox, selectBox } from "./filters.js";
import { dateTime } from "./format.js";
import { card, empty } from "./parts.js";
import { currentParams, href, hrefWith, queryString } from "./url.js";

const ESCAPE_CODES = /\x1b\[[0-9;?]*[A-Za-z]/g;
const WIDEST_SOURCE = 28;
const STREAMS = [["", "Both streams"], ["stdout", "stdout"], ["stderr", "stderr"]];

export async function loadLog(subject) {
  const { find, stream, log_page: before } = currentParams();
  const { notices, ...log } = await get("logs", { ...subject, find, stream, before });
  return { notices, log: { ...log, subject } };
}

/** `filters` are further controls, for beside the search box. */
export function logCard({ log }, { title = "Log", filters = [] } = {}) {
  const { subject, pieces } = log;
  const file = `api/log_file${queryString({ ...subject, stream: currentParams().stream })}`;
  const controls = filterBar(
    searchBox("Search all that is kept", "find"),
    filters,
    !subject.submission && selectBox("Stream", "stream", STREAMS),
    h("a.button", { href: file, download: true }, "Download"),
  );
  const hasSources = !(subject.task || subject.actor || subject.submission);
  return card(title, null, controls, position(log), pieces.length ? lines(pieces, hasSources) : nothing(log));
}

/** Says which part of the log this is, unless it is the whole. */
function position({ earlier }) {
  const { log_page: before, find } = currentParams();
  if (!earlier && !before) return null;
  const kind = find ? "matching lines" : "lines";
  let text = `The last 1,000 ${kind}. Earlier ones are kept too.`;
  if (before) text = earlier ? `1,000 earlier ${kind}.` : `The first ${kind} that are kept.`;
  return h(
    ".pager.row",
    h("span.soft.grow", text),
    earlier && h("a.button", { href: hrefWith({ log_page: earlier }) }, "Earlier lines"),
    before && h("a.button", { href: hrefWith({ log_page: "" }) }, "Latest lines"),
  );
}

function nothing({ is_certain, subject }) {
  const { log_page: before, find, stream } = currentParams();
  if (find || stream || before) return empty("No line matches", "All that is kept was searched.");
  if (!is_certain) return empty("Nothing has reached the head", "The notice above says what may be missing.");
  return empty("Nothing has been printed", whatIsLeftOut(subject));
}

function whatIsLeftOut({ task, actor, submission }) {
  if (task) return "What C code or a subprocess writes belongs to its worker, and is on the Logs page.";
  return actor || submission ? "What it prints appears here." : "Drivers are left out: only tasks and actors are shown.";
}

function lines(pieces, hasSources) {
  const longest = Math.max(...pieces.map((piece) => sourceName(piece).length));
  const width = Math.min(WIDEST_SOURCE, longest);
  const rows = pieces.map((piece) => [hasSources && source(piece, width), piece.gap ? gap(piece) : text(piece)]);
  return h("pre.block.log", { "data-follow": true, "data-key": currentParams().log_page }, rows);
}

function sourceName(piece) {
  return piece.source || (piece.pid ? `pid ${piece.pid}` : "");
}

/** The time, and a link to the task or, failing that, to the worker's whole log. */
function source(piece, width) {
  const name = sourceName(piece);
  const link = piece.task_id
    ? href("task", { id: piece.task_id })
    : href("logs", { node: piece.node_id, pid: piece.pid });
  const padding = " ".repeat(Math.max(0, width - name.length) + 2);
  return h("span.soft", `${dateTime(piece.time * 1000)} `, name && h("a", { href: link }, name), padding);
}

function gap(piece) {
  return h("strong.toned.bad.gap", { role: "note" }, `[${piece.gap}]\n`);
}

function text(piece) {
  const plain = piece.text.replace(ESCAPE_CODES, "").replace(/\n?$/, "\n");
  return h(piece.stream === "stderr" ? "span.toned.warn" : "span", plain);
}
