// The list of cluster events, and the table of them that other pages show.

import { combined, get } from "../api.js";
import { h } from "../dom.js";
import { filterBar, filterChips, nodeFilter, searchBox, selectBox } from "../filters.js";
import { words } from "../format.js";
import { actorLink, jobLink, nodeLink, taskLink } from "../links.js";
import { card, empty, time } from "../parts.js";
import { pager, table, tabs } from "../table.js";
import { href } from "../url.js";

const SEVERITIES = { ERROR: "Errors", WARNING: "Warnings", INFO: "Routine" };
const TONES = { ERROR: "bad", WARNING: "warn", INFO: "idle" };
const RANGES = [["", "Any time"], ["1h", "Last hour"], ["24h", "Last day"], ["7d", "Last week"]];
const MOST_EMBEDDED = 10;

function kindBadge(row) {
  return h(`span.badge.${TONES[row.severity]}`, { title: row.severity }, words(row.kind));
}

const COLUMNS = [
  { title: "Time", cell: (row) => time(row.timestamp * 1000), kind: "time", sortKey: "time" },
  { title: "Event", cell: kindBadge },
  { title: "What happened", cell: (row) => row.message, kind: "wrap" },
  { title: "Node", cell: (row) => nodeLink(row.node_id) },
  { title: "Job", cell: (row) => jobLink(row.submission_id ?? row.job_id) },
  { title: "Actor or task", cell: (row) => actorLink(row.actor_id) || taskLink(row.task_id) },
];
const key = (row) => row.event_id;

/** The latest events that pass a filter such as {job: ID}. Pass the result to `eventsCard`. */
export async function latestEvents(filter) {
  const { rows, count } = await get("events", filter);
  return { events: { rows: rows.slice(0, MOST_EMBEDDED), count, filter }, notices: [] };
}

export function eventsCard({ rows, count, filter }) {
  const columns = COLUMNS.slice(0, 3).map((column) => ({ ...column, sortKey: undefined }));
  const more = count > rows.length && h("a", { href: href("events", filter) }, `All ${count}`);
  return count > 0 && card("Events", more, table(columns, rows, { key }));
}

export const events = {
  title: "Events",
  subtitle: "What has happened to nodes, workers, actors and jobs, and why.",
  icon: "M4 11.5v-4.5a4 4 0 0 1 8 0v4.5M2.5 11.5h11M6.5 14h3",
  load: (params) => combined(get("events", params), get("choices")),
  render(data) {
    const kinds = [["", "All kinds"], ...data.kinds.map((kind) => [kind, words(kind)])];
    const filters = filterBar(
      searchBox("Search the messages"),
      selectBox("Kind", "kind", kinds),
      nodeFilter(data.choices),
      selectBox("Time", "since", RANGES),
      filterChips("job"),
    );
    const list = data.count
      ? [table(COLUMNS, data.rows, { key }), pager(data)]
      : empty("No event matches", "Widen the filters to see more.");
    return [filters, card("", null, tabs(data.groups, SEVERITIES), list)];
  },
};
