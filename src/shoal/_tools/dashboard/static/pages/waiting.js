// The explanations of waiting work, and a form in which to try a request.

import { combined, get } from "../api.js";
import { h } from "../dom.js";
import { counted, nodeName, resourceName, short, words } from "../format.js";
import { nodeLink } from "../links.js";
import { badge, card, empty, labels, notice } from "../parts.js";
import { table } from "../table.js";
import { changeParams, href } from "../url.js";

const MOST_VERDICTS = 12;

const VERDICTS = [
  { title: "Node", cell: (row) => nodeLink(row.node_id), sortBy: (row) => nodeName(row.node_id) },
  { title: "Verdict", cell: (row) => badge(row.reason), sortBy: (row) => row.reason },
  { title: "Because of", cell: (row) => resourceName(row.detail) },
  { title: "Labels", cell: (row) => labels(row.labels), kind: "wrap" },
];

export const waiting = {
  title: "Waiting",
  subtitle: "Why each kind of pending work is not running, in the scheduler's own words.",
  icon: "M8 1.75a6.25 6.25 0 1 0 .01 0zM8 4.5v3.5l2.5 1.5",
  load: (params) => combined(get("waiting"), params.asked && tryRequest(params)),
  render: (data, params) => [requestForm(data, params), waitingWork(data)],
};

/** Such as "3 tasks, 1 job". */
export function waitingKinds(totals) {
  return Object.entries(totals.by_kind)
    .map(([kind, count]) => counted(count, kind))
    .join(", ");
}

function waitingWork({ rows, waiting: totals }) {
  if (rows.length) {
    const summary = h("p", { id: "waiting-total" }, h("b", "Waiting: "), waitingKinds(totals));
    return [summary, rows.map(explanation)];
  }
  if (!totals.is_complete) {
    return card("", null, empty("It is not known what waits", "Some processes did not answer."));
  }
  const hint = "Every job, task, actor and placement group has a place.";
  return card("", null, empty("Nothing is waiting", hint));
}

function explanation(row) {
  const element = card(title(row), badge(row.verdict), prose(row.lines), verdictChips(row));
  element.dataset.key = `${row.kind} ${row.name}`;
  return element;
}

function title(row) {
  const link = h("a", { href: pageOf(row) }, row.name || short(row.id));
  if (row.kind === "job" && row.count > 1) {
    return [link, h("span.soft", ` and ${counted(row.count - 1, "more job")} like it`)];
  }
  return [link, h("span.soft", ` · ${counted(row.count, row.kind)}`)];
}

function pageOf({ kind, id, name, count }) {
  if (kind === "placement group") return href("groups");
  if (kind === "job" || count === 1) return href(kind, { id });
  return href(`${kind}s`, { state: "WAITING", q: kind === "task" && name });
}

function prose(lines) {
  return h("pre.prose", lines.join("\n"));
}

function verdictChips({ kind, nodes }) {
  const verdicts = Object.entries(nodes);
  const chips = verdicts.slice(0, MOST_VERDICTS).map(([nodeId, { reason, detail }]) => {
    const isOneBundle = kind === "placement group" && reason === "fits";
    const text = isOneBundle ? "has room for a bundle" : words(reason).toLowerCase();
    return h("span.chip", `${nodeName(nodeId)}: ${text}`, detail && ` (${detail})`);
  });
  const more = verdicts.length - chips.length;
  return chips.length > 0 && h(".row", chips, more > 0 && h("span.soft", `and ${more} more`));
}

/** The request is in the URL, so every refresh answers it anew. */
async function tryRequest({ resources, selector }) {
  try {
    const fit = await get("fit", { resources, selector });
    return { fit, notices: fit.notices };
  } catch (error) {
    return { refusal: error.message, notices: [] };
  }
}

function requestForm({ fit, refusal }, params) {
  function field(label, name, placeholder) {
    const attributes = { name, placeholder, value: params[name], autocomplete: "off" };
    return h("label.grow", label, h("input", { ...attributes, spellcheck: "false" }));
  }
  function onsubmit(event) {
    event.preventDefault();
    changeParams({ ...Object.fromEntries(new FormData(event.currentTarget)), asked: "1" });
  }
  // The answer goes as soon as it is no longer about what the fields say.
  const oninput = () => changeParams({ asked: "" });
  const form = h(
    "form.row",
    { onsubmit, oninput },
    field("Resources", "resources", "CPU=2, GPU=0.5, memory=4GiB"),
    field("Label selector", "selector", "zone=in(a,b), market-type=!spot"),
    h("button.primary", "Try it"),
  );
  const answer = fit && [h("p", badge(fit.reason)), prose(fit.lines), table(VERDICTS, fit.nodes)];
  return card(
    "Would it fit?",
    h("span.soft", "Asks the live nodes, and runs nothing"),
    form,
    h(".stack", { id: "verdict", "aria-live": "polite" }, answer, refusal && notice(refusal, "bad")),
  );
}
