// The list of objects, with what keeps each alive.

import { get } from "../api.js";
import { h } from "../dom.js";
import { bytes, shortTask } from "../format.js";
import { nodeLink } from "../links.js";
import { card, empty, stat } from "../parts.js";
import { pager, table, tabs } from "../table.js";

const PLACES = { store: "In the store", disk: "Spilled to disk", owner: "With their owners", pending: "Not made yet" };

const COLUMNS = [
  { title: "Object", cell: (row) => h("span.mono.soft", { title: row.object_id }, shortTask(row.object_id)) },
  { title: "Size", cell: (row) => row.size != null && bytes(row.size), kind: "number" },
  { title: "Made by", cell: (row) => row.made_by },
  { title: "Where", cell: (row) => (row.node_ids.length ? row.node_ids.map((id) => h("", nodeLink(id), row.place === "disk" && " (disk)"))
    : h("span.soft", { owner: "With its owner", pending: "Not made yet" }[row.place] ?? "Lost")) },
  { title: "Owner", cell: (row) => row.owner },
  { title: "Kept alive by", cell: (row) => row.holders.map(({ process, reason }) => h("", process, h("span.soft", `: ${reason}`))), kind: "wrap" },
];

export const objects = {
  title: "Objects",
  subtitle: "The largest first, with all that keeps each alive.",
  icon: "M2.5 4c0-2.7 11-2.7 11 0s-11 2.7-11 0v8c0 2.7 11 2.7 11 0v-8M2.5 8c0 2.7 11 2.7 11 0",
  refreshMs: 5000,
  load: (params) => get("objects", params),
  render: (data) => [
    h(".stats", ["store", "disk", "owner"].map((place) => stat(PLACES[place], bytes(data.sizes[place] ?? 0)))),
    card("", null, tabs(data.groups, PLACES),
      data.count ? table(COLUMNS, data.rows) : empty("There are no objects here", "A result, or a value given to put(), lasts while something refers to it."),
      pager(data)),
  ],
};
