// The explanations of waiting work, and a form in which to try a request.

import { get } from "../api.js";
import { embed, h } from "../dom.js";
import { counted, nodeName, short } from "../format.js";
import { badge, card, empty, labels } from "../parts.js";
import { table } from "../table.js";
import { href } from "../url.js";

const MOST_VERDICTS = 12;

const VERDICTS = [
  { title: "Node", cell: (row) => nodeName(row.node_id) },
  { title: "Verdict", cell: (row) => badge(row.reason) },
  { title: "Because of", cell: (row) => row.detail },
  { title: "Labels", cell: (row) => labels(row.labels), kind: "wrap" },
];

function requestForm() {
  const field = (title, name, value, placeholder) =>
    h("label.grow", title, h("input", { name, value, placeholder, autocomplete: "off", spellcheck: "false" }));
  const result = h(".stack", { id: "verdict", "aria-live": "polite" });
  const form = h("form.row",
    field("Resources", "resources", "CPU=1", "CPU=2, GPU=0.5, memory=4GiB"),
    field("Label selector", "selector", "", "zone=in(a,b), market-type=!spot"),
    h("button.primary", "Try it"));
  form.onsubmit = async (event) => {
    event.preventDefault();
    try {
      const { reason, lines, nodes } = await get("fit", Object.fromEntries(new FormData(form)));
      result.replaceChildren(h("p", badge(reason), " ", lines.join(" ")), table(VERDICTS, nodes));
    } catch (error) {
      result.replaceChildren(h(".notice.bad", error.message));
    }
  };
  return card("Would it fit?", h("span.soft", "Asks the live nodes, and runs nothing"), form, result);
}

function explanation({ kind, id, name, count, reason, text, nodes }) {
  const verdicts = Object.entries(nodes);
  const link = { task: href("tasks", { q: name }), actor: href("actor", { id }) }[kind] ?? href("groups");
  return card([h("a", { href: link }, name || short(id)), h("span.soft", ` · ${counted(count, kind)}`)], badge(reason),
    h("pre.prose", text.split("\n").slice(1).map((line) => line.slice(2)).join("\n")),
    verdicts.length > 0 && h(".row",
      verdicts.slice(0, MOST_VERDICTS).map(([node, verdict]) =>
        h("span.chip", `${nodeName(node)}: ${verdict.reason.replaceAll("_", " ")}${verdict.detail && ` (${verdict.detail})`}`)),
      verdicts.length > MOST_VERDICTS && h("span.soft", `and ${verdicts.length - MOST_VERDICTS} more`)));
}

const form = requestForm();

export const waiting = {
  title: "Waiting",
  subtitle: "Why each kind of pending work is not running, in the scheduler's own words.",
  icon: "M8 1.75a6.25 6.25 0 1 0 .01 0zM8 4.5v3.5l2.5 1.5",
  load: () => get("waiting"),
  render: ({ rows }) => [embed(form), rows.length ? rows.map(explanation)
    : card("", null, empty("Nothing is waiting", "Every task, actor and placement group has a place."))],
};
