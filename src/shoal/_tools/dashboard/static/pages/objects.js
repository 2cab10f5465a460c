// The list of objects, with where their copies are and what keeps each alive.

import { combined, get } from "../api.js";
import { h } from "../dom.js";
import { filterBar, nodeFilter, searchBox } from "../filters.js";
import { bytes, counted, shortTask } from "../format.js";
import { actorLink, jobLink, nodeLink, taskLink } from "../links.js";
import { card, empty, stat } from "../parts.js";
import { pager, table, tabs } from "../table.js";
import { href } from "../url.js";

const PLACES = {
  store: "In the store",
  disk: "Spilled to disk",
  owner: "With their owners",
  driver: "With drivers outside the cluster",
  pending: "Not made yet",
  lost: "Lost",
  unknown: "Place unknown",
};
const ALWAYS_SHOWN = ["store", "disk", "owner"];

const COLUMNS = [
  { title: "Object", cell: (row) => objectLink(row.object_id) },
  { title: "Size", cell: sizeOf, kind: "number", sortKey: "size" },
  { title: "Made by", cell: maker, sortKey: "made_by" },
  { title: "Copies", cell: copies, sortKey: "copies" },
  { title: "Owner", cell: owner, sortKey: "owner" },
  { title: "Kept alive by", cell: (row) => row.holders.map(holder), kind: "wrap" },
];

export const objects = {
  title: "Objects",
  subtitle: "The largest first, with all that keeps each alive.",
  icon: "M2.5 4c0-2.7 11-2.7 11 0s-11 2.7-11 0v8c0 2.7 11 2.7 11 0v-8M2.5 8c0 2.7 11 2.7 11 0",
  refreshMs: 5000,
  load: (params) => combined(get("objects", params), get("choices")),
  render,
};

function render(data) {
  const hint = "A result, or a value given to put(), lasts while something refers to it.";
  const places = Object.entries(PLACES).filter(([place]) => isShown(place, data.groups));
  return [
    filterBar(searchBox("Search ids, functions and holders"), nodeFilter(data.choices)),
    totals(data.totals),
    card(
      "",
      null,
      tabs(data.groups, Object.fromEntries(places)),
      data.count ? table(COLUMNS, data.rows) : empty("There are no objects here", hint),
      pager(data),
    ),
  ];
}

function isShown(place, amounts) {
  return ALWAYS_SHOWN.includes(place) || amounts[place] > 0;
}

function totals({ count, size, taken }) {
  const places = Object.keys(PLACES).filter((place) => isShown(place, taken));
  const title = (place) => (place === "owner" ? PLACES[place] : `${PLACES[place]}, every copy`);
  return h(
    ".stats",
    stat(`${counted(count, "object")}, each counted once`, bytes(size)),
    places.map((place) => stat(title(place), bytes(taken[place]))),
  );
}

function objectLink(id) {
  return h("a.mono", { href: href("objects", { q: id }), title: id }, shortTask(id));
}

function sizeOf(row) {
  return row.size != null && bytes(row.size);
}

function maker(row) {
  return taskLink(row.task_id, row.made_by) ?? row.made_by;
}

function owner(row) {
  return row.owner && process(row.owner, row.owner_ids);
}

function copies(row) {
  if (!row.copies.length) {
    return h("span.soft", row.place === "owner" ? "With its owner" : PLACES[row.place]);
  }
  return row.copies.map(({ place, node_id, host }) => {
    if (place === "driver") return h("", `A driver on ${host}, outside the cluster`);
    return h("", nodeLink(node_id), place === "disk" && " (disk)");
  });
}

/** With a link to its actor, task or job, or else to its node, where its worker is listed. */
function process(title, { actor_id, task_id, job_id, node_id }) {
  if (actor_id) return [`${title} `, actorLink(actor_id)];
  if (task_id) return [`${title} in task `, taskLink(task_id)];
  if (job_id) return [`${title} of job `, jobLink(job_id)];
  return node_id ? [`${title} on `, nodeLink(node_id)] : title;
}

function holder(row) {
  return h("", process(row.process, row), h("span.soft", ": ", reasonOf(row)));
}

function reasonOf({ reason, inside, argument_of }) {
  if (inside) return ["inside object ", objectLink(inside)];
  return argument_of ? h("a", { href: href("tasks", { q: argument_of }) }, reason) : reason;
}
