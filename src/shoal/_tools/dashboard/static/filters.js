// The controls that narrow a list. Each shows one parameter of the URL, and changes it.

import { h } from "./dom.js";
import { nodeName, short } from "./format.js";
import { changeParams, currentParams, hrefWith } from "./url.js";

const TYPING_PAUSE_MS = 150;

let typingTimer;
addEventListener("hashchange", () => clearTimeout(typingTimer));

export function filterBar(...controls) {
  return h(".filters.row", { role: "search" }, controls);
}

export function searchBox(placeholder, name = "q") {
  function oninput(event) {
    clearTimeout(typingTimer);
    typingTimer = setTimeout(setFilter, TYPING_PAUSE_MS, name, event.currentTarget.value);
  }
  const value = currentParams()[name];
  return h("input", { type: "search", placeholder, "aria-label": placeholder, value, oninput });
}

/** `options` are [value, title]. The one whose value is "" stands for no filter. */
export function selectBox(label, name, options) {
  const chosen = currentParams()[name] ?? "";
  const isListed = options.some(([value]) => value === chosen);
  const all = isListed ? options : [...options, [chosen, short(chosen)]];
  const onchange = (event) => setFilter(name, event.currentTarget.value);
  return h(
    "select",
    { "aria-label": label, "data-key": name, onchange },
    all.map(([value, title]) => h("option", { value, "data-key": value, selected: value === chosen }, title)),
  );
}

/** The parameter is "1" while it is ticked. */
export function checkBox(label, name) {
  const checked = Boolean(currentParams()[name]);
  const onchange = (event) => setFilter(name, event.currentTarget.checked ? "1" : "");
  return h("label.check", h("input", { type: "checkbox", checked, onchange }), label);
}

/** Sets `node` to a node's whole id. `choices` come from the view of that name. */
export function nodeFilter(choices) {
  const names = choices.nodes.map(({ id }) => nodeName(id));
  const options = choices.nodes.map(({ id, is_alive, has_left }) => {
    const name = nodeName(id);
    const title = names.indexOf(name) === names.lastIndexOf(name) ? name : `${name} ${short(id)}`;
    return [id, is_alive ? title : `${title} (${has_left ? "left" : "dead"})`];
  });
  return selectBox("Node", "node", [["", "All nodes"], ...options]);
}

/** Sets `job` to a job's id. */
export function jobFilter(choices) {
  const options = choices.jobs.map(({ id, name }) => [id, name === id ? id : `${name} (${id})`]);
  return selectBox("Job", "job", [["", "All jobs"], ...options]);
}

/** For filters that only links set: a chip for each that is set, which removes it. */
export function filterChips(...names) {
  const params = currentParams();
  return names
    .filter((name) => params[name])
    .map((name) => {
      const attributes = { href: hrefWith({ [name]: "", page: "" }), title: "Remove this filter" };
      return h("a.chip", attributes, `${name}: ${short(params[name])} ×`);
    });
}

/** Every table goes back to its first page. */
function setFilter(name, value) {
  const pages = Object.keys(currentParams()).filter((key) => key.endsWith("page"));
  changeParams({ ...Object.fromEntries(pages.map((key) => [key, ""])), [name]: value });
}
