// Tables that sort by a click on a heading, with the tabs and the pager of a long one.
//
// Their state is in the URL's `sort`, `state` and `page`. Where a page has several tables, each
// has a `prefix` for those names. The server's side is `views/paging.py`.

import { h } from "./dom.js";
import { number } from "./format.js";
import { changeParams, currentParams, hrefWith } from "./url.js";

const LARGEST_FIRST = ["number", "time"];
const collator = new Intl.Collator("en", { numeric: true });

/**
 * A column is {title, cell, kind, sortBy, sortKey}:
 * - `cell(row)` gives what is shown;
 * - `kind` is a class of its cells: "number", "time", "mono", "soft" or "wrap";
 * - `sortBy(row)` gives a value to sort by, for a table that has all its rows;
 * - `sortKey` names a key by which the server sorts, for a table with pages.
 *
 * `key(row)` tells the rows apart across refreshes. By default, a row's first link does.
 */
export function table(columns, rows, { prefix = "", key } = {}) {
  const order = currentParams()[`${prefix}sort`] ?? "";
  const headings = columns.map((column) => heading(column, order, prefix));
  const lines = sorted(rows, columns, order).map((row) => line(row, columns, key));
  return h(".scroll", h("table", h("thead", h("tr", headings)), h("tbody", lines)));
}

/** `counts` and `titles` are by state. */
export function tabs(counts, titles, { prefix = "" } = {}) {
  const chosen = currentParams()[`${prefix}state`] ?? "";
  const total = Object.values(counts).reduce((sum, count) => sum + count, 0);
  function tab(state, title, count) {
    const href = hrefWith({ [`${prefix}state`]: state, [`${prefix}page`]: "" });
    const attributes = { href, "aria-current": state === chosen && "true" };
    return h("a", attributes, `${title} `, h("span.soft", number(count)));
  }
  const others = Object.entries(titles).map(([state, title]) => tab(state, title, counts[state] ?? 0));
  return h(".tabs.row", tab("", "All", total), others);
}

export function pager({ start, size, count }, { prefix = "" } = {}) {
  if (count <= size) return null;
  function turn(title, step, disabled) {
    const onclick = () => changeParams({ [`${prefix}page`]: start / size + step });
    return h("button", { disabled, onclick }, title);
  }
  const end = Math.min(count, start + size);
  return h(
    ".pager.row",
    h("span.soft.grow", `${number(start + 1)} to ${number(end)} of ${number(count)}`),
    turn("Previous", -1, start === 0),
    turn("Next", 1, end === count),
  );
}

function sortName(column) {
  return column.sortKey ?? (column.sortBy && column.title.toLowerCase());
}

/** Clicks sort one way, then the other, and then as the server sends the rows. */
function heading(column, order, prefix) {
  const selector = column.kind === "number" ? "th.number" : "th";
  const name = sortName(column);
  if (!name) return h(selector, { scope: "col" }, column.title);
  const orders = LARGEST_FIRST.includes(column.kind) ? [`-${name}`, name] : [name, `-${name}`];
  const next = orders[orders.indexOf(order) + 1] ?? "";
  const onclick = () => changeParams({ [`${prefix}sort`]: next, [`${prefix}page`]: "" });
  const direction = { [name]: "ascending", [`-${name}`]: "descending" }[order];
  return h(selector, { scope: "col", "aria-sort": direction }, h("button", { onclick }, column.title));
}

/** Rows without a value come last. */
function sorted(rows, columns, order) {
  const sign = order.startsWith("-") ? -1 : 1;
  const name = sign < 0 ? order.slice(1) : order;
  const sortBy = columns.find((column) => sortName(column) === name)?.sortBy;
  if (!sortBy) return rows;
  const withValue = rows.filter((row) => sortBy(row) != null);
  withValue.sort((a, b) => sign * compare(sortBy(a), sortBy(b)));
  return [...withValue, ...rows.filter((row) => sortBy(row) == null)];
}

function compare(a, b) {
  return typeof a === "string" ? collator.compare(a, b) : a - b;
}

function line(row, columns, key) {
  const element = h("tr", columns.map(({ cell, kind = "" }) => h(`td.${kind}`, cell(row))));
  element.dataset.key = key ? key(row) : (element.querySelector("a")?.getAttribute("href") ?? "");
  return element;
}
