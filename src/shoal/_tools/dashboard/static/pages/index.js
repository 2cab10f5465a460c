// Every page, by its name in the URL. Those with an icon are in the menu, in this order.
//
// A page has:
// - a `title`, and perhaps a `subtitle`;
// - an `icon`, or the name of the `parent` that stands for it in the menu;
// - `load(params)`, which fetches its data, and `render(data, params)`, which builds its elements;
// - perhaps `refreshMs`.

import { accounts } from "./accounts.js";
import { actor, actors } from "./actors.js";
import { autoscaler } from "./autoscaler.js";
import { events } from "./events.js";
import { groups } from "./groups.js";
import { job } from "./job.js";
import { jobs } from "./jobs.js";
import { logs } from "./logs.js";
import { node } from "./node.js";
import { nodes } from "./nodes.js";
import { objects } from "./objects.js";
import { overview } from "./overview.js";
import { task, tasks } from "./tasks.js";
import { timeline } from "./timeline.js";
import { waiting } from "./waiting.js";

export const PAGES = new Map([
  ["overview", overview],
  ["nodes", nodes],
  ["node", node],
  ["jobs", jobs],
  ["job", job],
  ["accounts", accounts],
  ["tasks", tasks],
  ["task", task],
  ["actors", actors],
  ["actor", actor],
  ["waiting", waiting],
  ["groups", groups],
  ["objects", objects],
  ["timeline", timeline],
  ["logs", logs],
  ["events", events],
  ["autoscaler", autoscaler],
]);
