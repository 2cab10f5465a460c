// The panel that shows where a running task, actor or job is: its stacks, and a short profile.
// It asks only when a button is pressed, and keeps the answer across the page's refreshes.

import { get } from "./api.js";
import { embed, h, update } from "./dom.js";
import { flameGraph } from "./flame.js";
import { card, notice, time } from "./parts.js";

const PATIENCE_MS = 45_000;
const VIEWS = {
  stacks: { button: "Show the stack", waiting: "Asking…", draw: (row) => row.stacks.map(stack) },
  profile: { button: "Profile for 3 s", waiting: "Sampling…", draw: (row) => row.tree.map(flameGraph) },
};

let panel; // That of the page which was opened last.

/** For a page's `render`. Once the work has ended, the panel stays only if it shows something. */
export function stackPanel(id, isRunning) {
  if (!id) return null;
  if (panel?.id !== id) panel = { id, element: h(""), answers: {}, pending: new Set() };
  panel.isRunning = isRunning;
  draw(panel);
  return (isRunning || Object.keys(panel.answers).length > 0) && embed(panel.element);
}

function draw(shown) {
  const buttons = Object.entries(VIEWS).map(([name, view]) => {
    const isPending = shown.pending.has(name);
    const attributes = { disabled: isPending || !shown.isRunning, onclick: () => ask(shown, name) };
    return h("button", attributes, isPending ? view.waiting : view.button);
  });
  const answers = Object.keys(VIEWS).map((name) => shown.answers[name] && embed(shown.answers[name]));
  update(shown.element, card("Where it is", h(".row", buttons), answers));
}

async function ask(shown, name) {
  shown.pending.add(name);
  draw(shown);
  let content;
  try {
    const { rows } = await get(name, { id: shown.id }, PATIENCE_MS);
    content = [
      h("p.soft", "As of ", time(Date.now())),
      rows.map((row) => [rows.length > 1 && h("p", row.title), row.note && notice(row.note), VIEWS[name].draw(row)]),
    ];
  } catch (error) {
    content = notice(error.message, "bad");
  }
  shown.answers[name] = h(".stack", content);
  shown.pending.delete(name);
  draw(shown);
}

function stack({ title, task_ids: taskIds, frames }) {
  const lines = frames.map((frame) => [
    h("span.soft", `${frame.path}:${frame.line} in ${frame.function}\n`),
    frame.source && `    ${frame.source}\n`,
  ]);
  const count = taskIds.length > 1 && ` (${taskIds.length} calls)`;
  return h("", h("strong", title, count), lines.length > 0 && h("pre.block", lines));
}
