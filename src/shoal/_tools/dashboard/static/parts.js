// The small pieces that pages are made of. A tone is one of the colours of `style.css`: "accent",
// "good", "busy", "warn", "bad", "violet" or "idle".

import { h } from "./dom.js";
import { amount, counted, dateTime, number, resourceName, words } from "./format.js";

const TONES = {
  good: ["FINISHED", "ALIVE", "CREATED", "SUCCEEDED", "fits"],
  busy: ["RUNNING", "needs_new_nodes"],
  bad: ["FAILED", "LOST", "too_large", "too_few_nodes", "node_lost", "no_matching_node", "deadlock"],
  idle: ["DEAD", "LEFT", "REMOVED", "STOPPED", "ENDED", "CANCELLED"],
};
const WORDING = {
  PENDING_ARGS_AVAIL: "Needs arguments",
  DEPENDENCIES_UNREADY: "Needs arguments",
  PENDING_NODE_ASSIGNMENT: "Needs a node",
  PENDING_CREATION: "Starting",
  SUBMITTED_TO_WORKER: "At its worker",
  PENDING_ACTOR_TASK_ORDERING_OR_CONCURRENCY: "Queued at its actor",
};
const FIRST_RESOURCES = ["CPU", "GPU", "memory", "object_store_memory"];

export function badge(state, tone = toneOf(state)) {
  return h(`span.badge.${tone}`, { title: state }, WORDING[state] ?? words(state));
}

function toneOf(state) {
  return Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "warn";
}

/** `extra` goes beside the title. */
export function card(title, extra, ...body) {
  const header = title && h("header", h("h2", title), extra);
  return h("section.card", { "data-key": typeof title === "string" && title }, header, body);
}

/** What stands in the place of an empty list, perhaps with a command to try. */
export function empty(title, hint, command) {
  return h(".empty", h("strong", title), h("p", hint), command && h("code", command));
}

export function notice(text, tone = "warn") {
  return h(`.notice.${tone}`, text);
}

export function stat(label, value, link, tone = "") {
  const tag = link ? "a" : "div";
  return h(`${tag}.card.stat.${tone}`, { href: link }, label, h("strong", value));
}

/** A time with its date and zone, or nothing if there is none. */
export function time(ms) {
  return ms ? h("time", { datetime: new Date(ms).toISOString() }, dateTime(ms)) : null;
}

/** A bar that is filled to a share, perhaps with a mark at another. */
export function meter(share, tone = "accent", mark) {
  const filled = h("i", { style: { width: `${Math.min(1, share) * 100}%` } });
  const marker = mark != null && h("b", { style: { left: `calc(${mark * 100}% - 1px)` } });
  return h(`.meter.${tone}`, filled, marker);
}

/** A bar of tasks' counts, with the counts in words beside it. Reruns take no room in the bar. */
export function progress(counts) {
  const { finished = 0, failed = 0, lost = 0, cancelled = 0, running = 0, waiting = 0 } = counts;
  const ended = finished + failed + lost + cancelled;
  const parts = [
    { count: finished, word: "finished", tone: "good" },
    { count: failed, word: "failed", tone: "bad" },
    { count: lost, word: "lost", tone: "bad" },
    { count: cancelled, word: "cancelled", tone: "warn" },
    { count: running, word: "running", tone: "busy" },
    { count: waiting, word: "waiting", tone: "idle" },
  ].filter(({ count }) => count > 0);
  const reruns = ["retried", "preempted"]
    .filter((word) => counts[word])
    .map((word) => `${counted(counts[word], "attempt")} ${word}`);
  const text = [...parts.map(({ count, word }) => `${number(count)} ${word}`), ...reruns].join(", ");
  const attributes = {
    role: "progressbar",
    "aria-label": text,
    "aria-valuenow": ended,
    "aria-valuemax": ended + running + waiting,
  };
  const segments = parts.map(({ count, tone }) => h(`i.${tone}`, { style: { flexGrow: count } }));
  return h(".progress", h(".segments", attributes, segments), h("span.soft", text));
}

/** A meter for each resource. They are by name, as {used, total}. */
export function gauges(resources) {
  const first = FIRST_RESOURCES.filter((name) => name in resources);
  return [...new Set([...first, ...Object.keys(resources)])].map((name) => {
    const { used, total } = resources[name];
    const figures = `${amount(name, used)} of ${amount(name, total)}`;
    return h(".gauge", h("span", resourceName(name)), h("span.soft", figures), meter(used / total));
  });
}

export function labels(pairs) {
  const shown = Object.entries(pairs).filter(([key, value]) => value && key !== "ray.io/node-id");
  return h(".row", shown.map(([key, value]) => h("span.chip", `${key}=${value}`)));
}

/** Names with their values. Those without a value are left out. */
export function facts(pairs) {
  const known = Object.entries(pairs).filter(([, value]) => value || value === 0);
  return h("dl", known.map(([name, value]) => h("", { "data-key": name }, h("dt", name), h("dd", value))));
}
