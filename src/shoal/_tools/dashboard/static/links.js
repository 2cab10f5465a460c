// Links to the pages of nodes, jobs, actors and tasks. Each is nothing if there is no id.

import { h } from "./dom.js";
import { nodeName, short, shortTask } from "./format.js";
import { href } from "./url.js";

export function nodeLink(id) {
  return id && h("a", { href: href("node", { id }), title: id }, nodeName(id));
}

export function jobLink(id, title) {
  return id && link("job", id, title, id);
}

export function actorLink(id, title) {
  return id && link("actor", id, title, short(id));
}

export function taskLink(id, title) {
  return id && link("task", id, title, shortTask(id));
}

function link(page, id, title, shownId) {
  return h(title ? "a" : "a.mono", { href: href(page, { id }), title: id }, title || shownId);
}
