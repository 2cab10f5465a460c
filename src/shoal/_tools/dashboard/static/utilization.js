// What is really used of a node or of the cluster. A figure that is null is shown as unknown.

import { h } from "./dom.js";
import { bytes, counted, duration, number } from "./format.js";
import { meter } from "./parts.js";

const OLD_S = 5; // An older measurement is shown with its age.

/** `format(value)`, or the word "unknown". */
export function known(value, format) {
  return value == null ? "unknown" : format(value);
}

export function rate(bytesPerSecond) {
  return known(bytesPerSecond, (value) => `${bytes(Math.round(value))}/s`);
}

/** For the `utilization` of a node's row. */
export function nodeUtilization(use) {
  if (!use) return h("p.soft", "Unknown.");
  return [
    use.age_s > OLD_S && h("p.toned.warn", `Measured ${duration(Math.round(use.age_s))} ago.`),
    level("CPU", use.cpu, number),
    level("Memory", use.memory, bytes),
    use.disks.map((disk) => level(`Disk of ${disk.folder}`, disk, bytes)),
    traffic(use),
  ];
}

/** For the totals of `_state/utilization.py`. */
export function clusterUtilization(totals) {
  if (!totals.measured_nodes) return h("p.soft", "Unknown: no node has been measured.");
  const measured = `${counted(totals.measured_nodes, "node")} on ${counted(totals.machines, "machine")}`;
  const missing = totals.unmeasured_nodes > 0
    && ` What ${counted(totals.unmeasured_nodes, "more node")} may use is unknown.`;
  return [
    level("CPU", totals.cpu, number),
    totals.gpu && level("GPU", totals.gpu, number),
    level("Memory", totals.memory, bytes),
    totals.gpu_memory && level("GPU memory", totals.gpu_memory, bytes),
    level("Disk", totals.disk, bytes),
    traffic(totals),
    h("p.soft", `Measured by ${measured}. A machine counts once.`, missing),
  ];
}

/** A node's own level has a `scope`, and the part of it that the node's processes use. */
function level(title, amounts, format) {
  if (amounts?.used == null) return line(title, "unknown");
  const { used, total, scope, own } = amounts;
  return h(
    ".gauge",
    h("span", scope ? `${title} of the ${scope}` : title),
    h("span.soft", `${format(used)} of ${format(total)}`),
    meter(used / total, "good"),
    own != null && h("small.soft", `${format(own)} by this node's processes`),
  );
}

function traffic(use) {
  return [
    line("Disks", `read ${rate(use.disk_read_per_s)} · written ${rate(use.disk_written_per_s)}`),
    line("Network", `in ${rate(use.network_received_per_s)} · out ${rate(use.network_sent_per_s)}`),
  ];
}

function line(title, text) {
  return h(".gauge", h("span", title), h("span.soft", text));
}
