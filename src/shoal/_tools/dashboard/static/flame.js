// Draws a profile as a flame graph: callers above what they call, each as wide as its time.

import { h } from "./dom.js";

const SMALLEST_SHARE = 0.002; // Of the graph's width. Anything narrower is left out.
const TONES = ["accent", "busy", "good", "violet", "warn"];

/** `root` is a call or a thread, with its `seconds` and `children`. A click zooms in, or out. */
export function flameGraph(root) {
  const graph = h(".flame");

  function zoom(callers, focus) {
    const above = callers.map((caller, depth) => bar(caller, callers.slice(0, depth)));
    graph.replaceChildren(...above, column(focus, callers, focus.seconds, focus.seconds));
  }

  function column(node, callers, parentSeconds, shownSeconds) {
    const children = node.children
      .filter((child) => child.seconds > SMALLEST_SHARE * shownSeconds)
      .map((child) => column(child, [...callers, node], node.seconds, shownSeconds));
    const width = `${(100 * node.seconds) / parentSeconds}%`;
    return h("", { style: { width } }, bar(node, callers), h(".callees", children));
  }

  function bar(node, callers) {
    const share = `${Math.round((100 * node.seconds) / root.seconds)}%`;
    const name = node.title ?? `${node.function} (${node.path.split("/").pop()}:${node.line})`;
    const details = node.path ? `\n${node.path}:${node.line}\n${node.source}` : "";
    const attributes = { title: `${name}: ${share}${details}`, onclick: () => zoom(callers, node) };
    return h(`button.${toneOf(node)}`, attributes, `${name} ${share}`);
  }

  zoom([], root);
  return graph;
}

/** The frames of one file have one colour. */
function toneOf(node) {
  if (!node.path) return "idle";
  const sum = [...node.path].reduce((total, character) => total + character.codePointAt(0), 0);
  return TONES[sum % TONES.length];
}
