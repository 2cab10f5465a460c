// Numbers, sizes, times and ids as text.

export const number = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 2 : 0 });
export const compact = (value) => value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const percent = (share) => `${Math.round(share * 100)}%`;
export const short = (id) => id?.slice(0, 12);
export const clock = (ms) => (ms ? new Date(ms).toLocaleTimeString("en-GB") : "");
export const lastLine = (text) => text?.trim().split("\n").at(-1);

/** The names that users gave to nodes, by short id. Each answer of the server adds to it. */
export const nodeNames = new Map();
export const nodeName = (id) => nodeNames.get(short(id)) ?? short(id);

/** A task's or object's id is a counter, then its owner. */
export const shortTask = (id) => `${id.slice(16, 22)}·${id.startsWith("ffff") ? "init" : parseInt(id.slice(0, 16), 16)}`;

export function bytes(size) {
  const unit = Math.min(4, Math.floor(Math.log2(Math.max(size, 1)) / 10));
  return `${+(size / 1024 ** unit).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][unit]}`;
}

export function duration(seconds) {
  if (seconds == null) return "";
  if (seconds < 0.001) return `${Math.round(seconds * 1e6)} µs`;
  if (seconds < 1) return `${+(seconds * 1000).toPrecision(3)} ms`;
  if (seconds < 60) return `${+seconds.toPrecision(3)} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ${Math.floor(seconds % 60)} s`;
  return `${Math.floor(seconds / 3600)} h ${Math.floor((seconds % 3600) / 60)} min`;
}

export const lasted = (start, end) => (start ? duration(Math.max(0, (end || Date.now()) - start) / 1000) : "");

const IN_BYTES = new Map([["memory", "Memory"], ["object_store_memory", "Object store"], ["gpu_memory", "GPU memory"]]);
export const resourceName = (name) => IN_BYTES.get(name) ?? name;
export const amount = (name, value) => (IN_BYTES.has(name) ? bytes(value) : number(value));
export const shape = (amounts) =>
  Object.entries(amounts ?? {}).sort(([a], [b]) => (a < b ? -1 : 1))
    .map(([name, value]) => `${amount(name, value)} ${IN_BYTES.get(name)?.toLowerCase() ?? name}`).join(", ");

export function words(constant) {
  const text = constant.replaceAll("_", " ").toLowerCase();
  return text[0].toUpperCase() + text.slice(1);
}
