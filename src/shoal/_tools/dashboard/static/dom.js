// Builds elements, and updates the page in place. Everything from the cluster enters the page
// through these functions, and always as text, never as markup.
//
// A page builds all its elements anew for each refresh, and `update` copies the differences into
// the elements on the screen. Those stay, and so do the focus, typed text, open details and scroll
// positions. It follows that a handler must reach its element through `event.currentTarget`.

const handlerNames = new WeakMap(); // By element, such as ["onclick"].
const embedded = new WeakMap(); // By placeholder, the element that it stands for.
const selfUpdating = new WeakSet();

/** Flattens nested lists of children, and drops null, false and "". */
export function present(children) {
  return [children].flat(Infinity).filter((child) => child || child === 0);
}

/**
 * h("a.class.other", {href}, ...children). The attributes may be left out. A "data-key" tells an
 * element from its siblings when their order changes. With "data-follow", an element that is
 * scrolled to its end stays there as it grows.
 */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  const element = document.createElement(tag || "div");
  element.classList.add(...classes.filter(Boolean));
  return fill(element, attributes, rest);
}

export function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** Stands for an element that is built once and updates itself, such as a canvas. */
export function embed(element) {
  const placeholder = h("");
  embedded.set(placeholder, element);
  selfUpdating.add(element);
  return placeholder;
}

/** Makes the parent's children look like the given ones. */
export function update(parent, children) {
  const focused = document.activeElement;
  const following = [...parent.querySelectorAll("[data-follow]")];
  const scrolledUp = following.filter((element) => !isScrolledToEnd(element));
  updateChildren(parent, h("", children));
  for (const element of parent.querySelectorAll("[data-follow]")) {
    if (!scrolledUp.includes(element)) element.scrollTop = element.scrollHeight;
  }
  // An element loses the focus when it is moved, as a row is.
  if (focused !== document.activeElement && focused.isConnected) {
    focused.focus({ preventScroll: true });
  }
}

function fill(element, attributes, children) {
  const handlers = [];
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) {
      element[name] = value;
      handlers.push(name);
    } else if (name === "style") {
      Object.assign(element.style, value);
    } else if (value !== false && value != null) {
      element.setAttribute(name, value);
    }
  }
  if (handlers.length) handlerNames.set(element, handlers);
  for (const child of present(children)) element.append(child);
  return element;
}

function isScrolledToEnd(element) {
  return element.scrollTop + element.clientHeight >= element.scrollHeight - 4;
}

/** A new node updates the first old one among its siblings that has the same identity. */
function identity(node) {
  return `${node.nodeName} ${node.classList?.[0]} ${node.dataset?.key}`;
}

function updateChildren(parent, model) {
  const reusable = [...parent.childNodes].filter((node) => !selfUpdating.has(node));
  const unused = Map.groupBy(reusable, identity);
  const children = [...model.childNodes].map((child) => {
    if (embedded.has(child)) return embedded.get(child);
    const old = unused.get(identity(child))?.shift();
    return old ? updateNode(old, child) : withEmbedded(child);
  });
  const wanted = new Set(children);
  for (const node of [...parent.childNodes]) {
    if (!wanted.has(node)) node.remove();
  }
  let next = parent.firstChild;
  for (const child of children) {
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
}

/** Replaces the placeholders inside a node that is new to the page. */
function withEmbedded(node) {
  for (const inner of node.querySelectorAll?.("div:empty") ?? []) {
    if (embedded.has(inner)) inner.replaceWith(embedded.get(inner));
  }
  return node;
}

function updateNode(node, model) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== model.data) node.data = model.data;
    return node;
  }
  // What the user has typed or chosen stays, unless the page now says otherwise.
  const entry = renderedEntry(model);
  const isOverruled = entry !== renderedEntry(node) && !isBeingTyped(node);
  updateAttributes(node, model);
  updateChildren(node, model);
  if (isOverruled) node[node.type === "checkbox" ? "checked" : "value"] = entry;
  return node;
}

function isBeingTyped(element) {
  return element.matches("input:focus") && element.type !== "checkbox";
}

/** What a form control was built with. Other elements have nothing. */
function renderedEntry(element) {
  if (element.matches("select")) return element.querySelector("[selected]")?.value ?? "";
  if (!element.matches("input")) return undefined;
  return element.type === "checkbox" ? element.defaultChecked : element.defaultValue;
}

function updateAttributes(element, model) {
  for (const name of new Set([...element.getAttributeNames(), ...model.getAttributeNames()])) {
    const value = model.getAttribute(name);
    if (name === "open" || value === element.getAttribute(name)) continue;
    if (value === null) element.removeAttribute(name);
    else if (name === "style") element.style.cssText = value; // The page's policy forbids the other way.
    else element.setAttribute(name, value);
  }
  const handlers = handlerNames.get(model) ?? [];
  for (const name of [...(handlerNames.get(element) ?? []), ...handlers]) {
    element[name] = model[name];
  }
  handlerNames.set(element, handlers);
}
