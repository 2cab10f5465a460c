// The list of actors, and the page of one actor.

import { stackPanel } from "../stacks.js";
import { combined, get } from "../api.js";
import { h } from "../dom.js";
import { filterBar, filterChips, searchBox } from "../filters.js";
import { lastLine, lasted, shape, short } from "../format.js";
import { nodeLink } from "../links.js";
import { log } from "../log.js";
import { badge, card, empty, facts } from "../parts.js";
import { pager, table, tabs } from "../table.js";
import { href } from "../url.js";

const STATES = { ALIVE: "Alive", WAITING: "Waiting", DEAD: "Dead" };
const death = (row) => row.death_cause?.actor_died_error_context.error_message;

const COLUMNS = [
  { title: "Class", cell: (row) => h("a", { href: href("actor", { id: row.actor_id }) }, row.class_name) },
  { title: "Name", cell: (row) => row.name || h("span.mono.soft", short(row.actor_id)) },
  { title: "State", cell: (row) => badge(row.state) },
  { title: "Node", cell: (row) => nodeLink(row.node_id) },
  { title: "Asks for", cell: (row) => shape(row.required_resources) },
  { title: "Restarts", cell: (row) => row.num_restarts, kind: "number" },
  { title: "Age", cell: (row) => lasted(row.start_time_ms, row.end_time_ms), kind: "number" },
  { title: "Cause of death", cell: (row) => lastLine(death(row))?.replace(/^.*?Actor .*?\): /, ""), kind: "soft" },
];

export const actors = {
  title: "Actors",
  subtitle: "Live actors first, then those that have ended.",
  icon: "M8 1.5l5.5 3.2v6.6l-5.5 3.2-5.5-3.2v-6.6zM2.5 4.7l5.5 3.3 5.5-3.3M8 8v6.5",
  load: (params) => get("actors", params),
  render(data, params) {
    const none = params.q || params.state || params.job ? empty("No actor matches", "Change the filter, or choose another state.")
      : empty("There are no actors", "An instance of a remote class appears here.", "counter = Counter.remote()");
    return [
      filterBar(searchBox("Filter by class, name or id"), filterChips("job")),
      card("", null, tabs(data.groups, STATES), data.count ? table(COLUMNS, data.rows) : none, pager(data)),
    ];
  },
};

export const actor = {
  title: "Actor",
  parent: "actors",
  async load({ id }) {
    const data = await get("actor", { id });
    return combined(data, data.actor && get("logs", { actor: id }));
  },
  render: ({ actor: row, explanation, pieces }) => (row ? [
    card(row.name ? `${row.class_name} “${row.name}”` : row.class_name, badge(row.state),
      facts({
        Id: h("span.mono", row.actor_id),
        Namespace: row.ray_namespace,
        Lifetime: row.is_detached ? "Detached" : "Ends with its creator",
        Node: nodeLink(row.node_id),
        Process: row.pid || null,
        "Asks for": shape(row.required_resources),
        Restarts: row.num_restarts,
        Age: lasted(row.start_time_ms, row.end_time_ms),
        Calls: h("a", { href: href("tasks", { actor: row.actor_id }) }, "See its calls"),
      }),
      death(row) && h("pre.block.bad", death(row))),
    stackPanel(row.actor_id, row.state !== "DEAD"),
    explanation && card("Explanation", null, h("pre.prose", explanation)),
    card("Log", null, log(pieces)),
  ] : card("", null, empty("There is no such actor", "The latest 10,000 dead ones are remembered."))),
};
