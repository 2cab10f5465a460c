// The latest output of the cluster, or of one node.

import { get } from "../api.js";
import { filterBar, filterChips, searchBox } from "../filters.js";
import { log } from "../log.js";
import { card, empty } from "../parts.js";

export const logs = {
  title: "Logs",
  subtitle: "The last 1,000 lines that tasks and actors have printed.",
  icon: "M2 2.5h12v11h-12zM4.5 6l2 2-2 2M8.5 10.5h3",
  load: ({ node }) => get("logs", { node }),
  render({ pieces }, { q = "" }) {
    const found = pieces.filter((piece) => `${piece.source} ${piece.text}`.toLowerCase().includes(q.toLowerCase()));
    return [filterBar(searchBox("Find in these lines"), filterChips("node")),
      card("", null, q && !found.length ? empty("No line matches", "Older lines are kept too.", "shoal logs --tail -1") : log(found, true))];
  },
};
