// The output of the whole cluster, which can be narrowed to a node, a job or a worker.

import { combined, get } from "../api.js";
import { filterChips, jobFilter, nodeFilter } from "../filters.js";
import { loadLog, logCard } from "../log.js";

export const logs = {
  title: "Logs",
  subtitle: "What tasks and actors have printed, as the head keeps it.",
  icon: "M2 2.5h12v11h-12zM4.5 6l2 2-2 2M8.5 10.5h3",
  load: ({ node, job, pid }) => combined(loadLog({ node, job, pid }), get("choices")),
  render(data) {
    const filters = [nodeFilter(data.choices), jobFilter(data.choices), filterChips("pid")];
    return logCard(data, { title: "", filters });
  },
};
