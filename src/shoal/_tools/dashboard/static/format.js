// Numbers, sizes, times and ids as text.

const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];
const RESOURCES_IN_BYTES = new Map([
  ["memory", "Memory"],
  ["object_store_memory", "Object store"],
  ["gpu_memory", "GPU memory"],
]);
// Swedish writes dates as ISO 8601 does. Both are in the browser's time zone.
const DATE_FORMAT = new Intl.DateTimeFormat("sv", { dateStyle: "short" });
const CLOCK_FORMAT = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
const ZONE_FORMAT = new Intl.DateTimeFormat("en", { timeZoneName: "short" });

/** The names that users gave to nodes, by short id. Each answer of the server adds to it. */
export const nodeNames = new Map();

export function number(value) {
  return value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 2 : 0 });
}

/** Such as 51K. */
export function compact(value) {
  return value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });
}

export function counted(count, noun) {
  return `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
}

export function percent(share) {
  return `${Math.round(share * 100)}%`;
}

export function bytes(size) {
  const unit = Math.min(BYTE_UNITS.length - 1, Math.floor(Math.log2(Math.max(size, 1)) / 10));
  return `${Number((size / 1024 ** unit).toFixed(1))} ${BYTE_UNITS[unit]}`;
}

/** Such as 2026-03-01 14:05:09 UTC. */
export function dateTime(ms) {
  if (!ms) return "";
  const zone = ZONE_FORMAT.formatToParts(ms).find((part) => part.type === "timeZoneName");
  return `${DATE_FORMAT.format(ms)} ${clock(ms)} ${zone.value}`;
}

/** The time of day alone, for the ticks of an axis that has a date elsewhere. */
export function clock(ms) {
  return CLOCK_FORMAT.format(ms);
}

export function duration(seconds) {
  if (seconds == null) return "";
  if (seconds < 0.001) return `${Math.round(seconds * 1e6)} µs`;
  if (seconds < 1) return `${Number((seconds * 1000).toPrecision(3))} ms`;
  if (seconds < 60) return `${Number(seconds.toPrecision(3))} s`;
  const minutes = Math.floor(seconds / 60);
  if (minutes < 60) return `${minutes} min ${Math.floor(seconds % 60)} s`;
  const hours = Math.floor(minutes / 60);
  if (hours < 48) return `${hours} h ${minutes % 60} min`;
  const days = Math.floor(hours / 24);
  return hours % 24 ? `${days} d ${hours % 24} h` : `${days} d`;
}

/** From one time in milliseconds to another, or to now. */
export function lasted(start, end) {
  return start ? duration(Math.max(0, (end || Date.now()) - start) / 1000) : "";
}

export function short(id) {
  return id?.slice(0, 12);
}

export function nodeName(id) {
  return nodeNames.get(short(id)) ?? short(id);
}

/** A task's or object's id is a counter, then its owner. */
export function shortTask(id) {
  const counter = id.startsWith("ffff") ? "init" : parseInt(id.slice(0, 16), 16);
  return `${id.slice(16, 22)}·${counter}`;
}

export function resourceName(name) {
  return RESOURCES_IN_BYTES.get(name) ?? name;
}

/** An amount of the named resource. */
export function amount(name, value) {
  return RESOURCES_IN_BYTES.has(name) ? bytes(value) : number(value);
}

/** Such as "2 CPU, 4 GiB memory". */
export function shape(amounts) {
  const parts = Object.keys(amounts ?? {}).sort().map((name) => {
    const unit = RESOURCES_IN_BYTES.has(name) ? resourceName(name).toLowerCase() : name;
    return `${amount(name, amounts[name])} ${unit}`;
  });
  return parts.join(", ");
}

/** "TOO_LARGE" becomes "Too large". */
export function words(constant) {
  const text = constant.replaceAll("_", " ").toLowerCase();
  return text[0].toUpperCase() + text.slice(1);
}
