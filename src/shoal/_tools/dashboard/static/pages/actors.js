// The list of actors, and the page of one actor.

import { stackPanel } from "../stacks.js";
import { combined, get } from "../api.js";
import { h } from "../dom.js";
import { checkBox, filterBar, jobFilter, nodeFilter, searchBox } from "../filters.js";
import { lasted, number, shape, short } from "../format.js";
import { actorLink, jobLink, nodeLink } from "../links.js";
import { loadLog, logCard } from "../log.js";
import { badge, card, empty, facts, time } from "../parts.js";
import { pager, table, tabs } from "../table.js";
import { href } from "../url.js";

const STATES = { ALIVE: "Alive", WAITING: "Waiting", DEAD: "Dead" };
const FILTERS = ["q", "state", "job", "node"];

const COLUMNS = [
  { title: "Class", cell: (row) => actorLink(row.actor_id, row.class_name), sortKey: "class" },
  { title: "Name", cell: (row) => row.name || h("span.mono.soft", short(row.actor_id)), sortKey: "name" },
  { title: "State", cell: stateBadge, sortKey: "state" },
  { title: "Job", cell: (row) => jobLink(row.job_id), sortKey: "job" },
  { title: "Node", cell: (row) => nodeLink(row.node_id), sortKey: "node" },
  { title: "Asks for", cell: request },
  { title: "Restarts", cell: (row) => row.num_restarts, kind: "number", sortKey: "restarts" },
  { title: "Age", cell: age, kind: "number", sortKey: "age" },
  { title: "Cause of death", cell: deathCell, kind: "wrap", sortKey: "death" },
];

export const actors = {
  title: "Actors",
  subtitle: "Live actors first, then those that have ended.",
  icon: "M8 1.5l5.5 3.2v6.6l-5.5 3.2-5.5-3.2v-6.6zM2.5 4.7l5.5 3.3 5.5-3.3M8 8v6.5",
  load: (params) => combined(get("actors", params), get("choices")),
  render(data, params) {
    const list = data.count ? table(COLUMNS, data.rows) : noActors(data, params);
    return [
      filterBar(
        searchBox("Filter by class, name, id or cause of death"),
        jobFilter(data.choices),
        nodeFilter(data.choices),
        checkBox(data.hidden ? `Internal (${number(data.hidden)} hidden)` : "Internal", "internal"),
      ),
      card("", null, tabs(data.groups, STATES), list, pager(data)),
    ];
  },
};

export const actor = {
  title: "Actor",
  parent: "actors",
  async load({ id }) {
    const data = await get("actor", { id });
    return combined(data, data.actor && loadLog({ actor: id }));
  },
  render({ actor: row, explanation, log }) {
    if (!row) {
      const hint = "The id is wrong, or the actor died and is no longer kept.";
      return card("", null, empty("There is no such actor", hint));
    }
    return [
      actorCard(row),
      stackPanel(row.actor_id, row.state !== "DEAD"),
      explanation && card("Explanation", null, h("pre.prose", explanation)),
      logCard({ log }),
    ];
  },
};

function noActors({ hidden }, params) {
  if (FILTERS.some((name) => params[name])) {
    return empty("No actor matches", "Change the filter, or choose another state.");
  }
  if (hidden) return empty("There are only internal actors", "Tick Internal to see them.");
  const hint = "An instance of a remote class appears here.";
  return empty("There are no actors", hint, "counter = Counter.remote()");
}

function actorCard(row) {
  const death = row.death_cause?.actor_died_error_context.error_message;
  return card(
    row.name ? `${row.class_name} “${row.name}”` : row.class_name,
    stateBadge(row),
    facts({
      Id: h("span.mono", row.actor_id),
      Job: jobLink(row.job_id),
      Namespace: row.ray_namespace,
      Lifetime: row.is_detached ? "Detached" : "Ends with its creator",
      Node: nodeLink(row.node_id),
      Process: row.pid || null,
      "Asks for": request(row),
      Restarts: row.num_restarts,
      Created: time(row.start_time_ms) ?? unknown(),
      Died: time(row.end_time_ms),
      Age: age(row),
      Calls: h("a", { href: href("tasks", { actor: row.actor_id }) }, "See its calls"),
    }),
    row.death_summary && h(`p.toned.${deathTone(row)}`, row.death_summary),
    row.has_failed && h("pre.block.bad", death),
  );
}

function stateBadge(row) {
  if (row.is_debugger_paused) return badge("PAUSED");
  return badge(row.state, row.has_failed ? "bad" : undefined);
}

function request(row) {
  return row.required_resources ? shape(row.required_resources) || "Nothing" : unknown();
}

function age(row) {
  return lasted(row.start_time_ms, row.end_time_ms) || unknown();
}

function unknown() {
  return h("span.soft", "Unknown");
}

function deathCell(row) {
  return row.death_summary && h(`span.toned.${deathTone(row)}`, row.death_summary);
}

function deathTone(row) {
  return row.has_failed ? "bad" : "idle";
}
