// The list of tasks, and the page of one task.

import { stackPanel } from "../stacks.js";
import { combined, get } from "../api.js";
import { h } from "../dom.js";
import { filterBar, filterChips, searchBox } from "../filters.js";
import { duration, lastLine, lasted, shape, short, shortTask, words } from "../format.js";
import { nodeLink } from "../links.js";
import { log } from "../log.js";
import { badge, card, empty, facts, time } from "../parts.js";
import { pager, table, tabs } from "../table.js";
import { href } from "../url.js";

const STATES = { RUNNING: "Running", WAITING: "Waiting", FINISHED: "Finished", FAILED: "Failed" };
const took = (row) => (row.state === "RUNNING" ? lasted(row.start_time_ms) : duration(row.took_s));

const COLUMNS = [
  { title: "Name", cell: (row) => [h("a", { href: href("task", { id: row.task_id }) }, row.name),
    row.attempt_number > 0 && h("span.soft", ` retry ${row.attempt_number}`)] },
  { title: "Id", cell: (row) => h("span.mono.soft", { title: row.task_id }, shortTask(row.task_id)) },
  { title: "State", cell: (row) => badge(row.state) },
  { title: "Node", cell: (row) => nodeLink(row.node_id) },
  { title: "Began", cell: (row) => time(row.start_time_ms), kind: "time" },
  { title: "Took", cell: took, kind: "number" },
  { title: "Error", cell: (row) => h("span.toned.bad", lastLine(row.error_message)) },
];

export const tasks = {
  title: "Tasks",
  subtitle: "Tasks and actor calls: first the unfinished, then the latest.",
  icon: "M2 4l1 1 2-2M2 11l1 1 2-2M8 4.5h6M8 11.5h6",
  load: (params) => get("tasks", params),
  render(data, params) {
    const isFiltered = params.q || params.state || params.job || params.actor;
    const none = isFiltered ? empty("No task matches", "Change the filter, or choose another state.")
      : empty("No task has been submitted", "Call a remote function, and it appears here.", "shoal run app.py");
    return [
      filterBar(searchBox("Filter by name or id"), filterChips("job", "actor")),
      card("", null, tabs(data.groups, STATES), data.count ? table(COLUMNS, data.rows) : none, pager(data)),
    ];
  },
};

const attempt = (row, _, all) =>
  card(all.length > 1 ? `${row.name}, attempt ${row.attempt_number + 1}` : row.name, badge(row.state),
    facts({
      Id: h("span.mono", row.task_id),
      Kind: words(row.type),
      Actor: row.actor_id && h("a.mono", { href: href("actor", { id: row.actor_id }) }, short(row.actor_id)),
      "Submitted by": row.parent_task_id.startsWith("f".repeat(40)) ? `The driver of job ${row.job_id}`
        : h("a.mono", { href: href("task", { id: row.parent_task_id }) }, shortTask(row.parent_task_id)),
      Node: nodeLink(row.node_id),
      Process: row.worker_pid,
      "Asks for": shape(row.required_resources),
      Began: time(row.start_time_ms),
      Took: took(row),
      Failure: row.error_type && words(row.error_type),
    }),
    row.error_message && h("pre.block.bad", row.error_message));

export const task = {
  title: "Task",
  parent: "tasks",
  load: ({ id }) => combined(get("task", { id }), get("logs", { task: id })),
  render: ({ attempts, explanation, pieces }) => [
    attempts.length ? attempts.map(attempt) : card("", null, empty("This task is not in the history", "The history keeps the latest 100,000.")),
    stackPanel(attempts[0]?.task_id, attempts.some((each) => each.state === "RUNNING")),
    explanation && card("Explanation", null, h("pre.prose", explanation)),
    card("Log", null, log(pieces)),
  ],
};
