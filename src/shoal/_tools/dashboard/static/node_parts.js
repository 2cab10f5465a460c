// The pieces that the list of nodes and a node's own page share.

import { h } from "./dom.js";
import { bytes, counted, duration, number, percent, short } from "./format.js";
import { actorLink, jobLink, taskLink } from "./links.js";
import { badge, meter, notice, time } from "./parts.js";
import { href } from "./url.js";
import { known } from "./utilization.js";

export function nodeBadges(node) {
  return [node.is_head_node && h("span.badge.accent", "Head"), badge(node.condition)];
}

/** Why and when it died or left, or what is wrong with it. Nothing for a healthy node. */
export function nodeTrouble(node) {
  if (node.state === "DEAD") {
    const ending = node.condition === "LEFT" ? "Left at " : "Declared dead at ";
    const when = node.end_time_ms ? [ending, time(node.end_time_ms), ". "] : null;
    return h("p", when, node.state_message);
  }
  if (node.warning) return notice(node.warning);
  if (node.condition !== "NOT_ANSWERING") return null;
  const heard = node.silent_s ? `, and was last heard ${duration(node.silent_s)} ago` : "";
  return notice(`It does not answer${heard}. What it runs and uses now is unknown.`);
}

/** Such as "2 tasks · 1 actor". Nothing if the node did not answer. */
export function workCounts({ counts }) {
  if (!counts) return null;
  const parts = [counted(counts.tasks, "task"), counted(counts.actors, "actor")];
  if (counts.commands) parts.push(counted(counts.commands, "command"));
  return parts.join(" · ");
}

export function reservedTitle(node) {
  return node.counts ? "Reserved" : "Reserved, when it last reported";
}

/** A link to the task, actor, job or placement group that holds a worker or a GPU. */
export function workLink({ kind, id, name }) {
  if (!id) return kind === "actor" ? "an actor that is starting" : "a task";
  if (kind === "placement group") {
    return ["Kept for placement group ", h("a.mono", { href: href("groups", { q: id }) }, short(id))];
  }
  if (kind === "job") return ["job ", jobLink(id)];
  return [`${name} `, kind === "actor" ? actorLink(id) : taskLink(id)];
}

export function gpuList(gpus) {
  if (!gpus.length) return null;
  const problems = new Set(gpus.map((gpu) => gpu.problem).filter(Boolean));
  return [h(".devices", gpus.map(gpuBox)), [...problems].map((problem) => h("p.soft", problem))];
}

function gpuBox(gpu) {
  return h(
    ".device.gauge",
    h("span", { title: gpu.uuid }, `GPU ${gpu.index}`),
    h("span.soft", `${percent(gpu.reserved)} reserved`),
    meter(gpu.reserved, "violet"),
    gpuHolders(gpu),
    gpu.name && h("small", gpu.name),
    gpuUse(gpu).map((text) => h("small", text)),
  );
}

function gpuHolders({ holders }) {
  if (!holders) return h("small", "Holders unknown");
  if (!holders.length) return h("small", "Free");
  return holders.map((holder) => h("small", workLink(holder), ` (${number(holder.share)})`));
}

function gpuUse(gpu) {
  if (gpu.busy_percent == null && gpu.memory_used == null) return ["Use unknown"];
  const memory = known(gpu.memory_used, (used) => `${bytes(used)} of ${bytes(gpu.memory_total)}`);
  const load = [
    `Load ${known(gpu.busy_percent, (busy) => `${busy}%`)}`,
    gpu.power_mw != null && `${Math.round(gpu.power_mw / 1000)} W`,
    gpu.temperature_c != null && `${gpu.temperature_c} °C`,
  ];
  return [load.filter(Boolean).join(" · "), `Memory ${memory}`];
}
