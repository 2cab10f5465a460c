// Placement groups, with their bundles drawn on the nodes.

import { get } from "../api.js";
import { h } from "../dom.js";
import { filterBar, searchBox } from "../filters.js";
import { counted, percent, shape, short } from "../format.js";
import { jobLink, nodeLink } from "../links.js";
import { badge, card, empty, labels, meter } from "../parts.js";
import { table } from "../table.js";
import { href } from "../url.js";

const TONES = ["accent", "violet", "warn", "busy", "good"];

const COLUMNS = [
  { title: "Group", cell: (group) => [h(`i.swatch.${group.tone}`), title(group)], sortBy: title },
  { title: "State", cell: state, sortBy: (group) => group.state },
  { title: "Strategy", cell: (group) => group.strategy, kind: "mono", sortBy: (group) => group.strategy },
  { title: "Bundles", cell: placedBundles, kind: "number", sortBy: (group) => group.bundles.length },
  { title: "Job", cell: creator, sortBy: (group) => group.creator_job_id },
];

export const groups = {
  title: "Placement groups",
  subtitle: "Each bundle on its node. A bar shows how much of a bundle is in use.",
  icon: "M2 2h5v5h-5zM9 2h5v5h-5zM2 9h5v5h-5zM9 9h5v5h-5z",
  load: ({ q }) => get("groups", { q }),
  render(data, { q }) {
    const filters = filterBar(searchBox("Filter by name or id"));
    if (q && !data.groups.length) {
      return [filters, card("", null, empty("No group matches", "It may have been removed."))];
    }
    if (!data.groups.length) {
      const hint = "A group reserves resources on several nodes at once.";
      const example = 'placement_group([{"CPU": 1}] * 4, strategy="SPREAD")';
      return card("", null, empty("There are no placement groups", hint, example));
    }
    const rows = data.groups.map((group, index) => ({ ...group, tone: TONES[index % TONES.length] }));
    const unplaced = tilesOn("", rows);
    const removed = data.removed > 0 && h("span.soft", `${counted(data.removed, "other")} removed`);
    return [
      filters,
      h(
        ".grid",
        unplaced.length > 0 && card("Not placed", whyLink(), h(".devices", unplaced)),
        data.nodes.map((node) => nodeCard(node, rows)),
      ),
      card("Groups", removed, table(COLUMNS, rows, { key: (group) => group.placement_group_id })),
    ];
  },
};

function title(group) {
  return group.name || short(group.placement_group_id);
}

function whyLink() {
  return h("a", { href: href("waiting") }, "Why?");
}

function state(group) {
  return [badge(group.state), group.state !== "CREATED" && [" ", whyLink()]];
}

function placedBundles({ bundles }) {
  const placed = bundles.filter((bundle) => bundle.node_id).length;
  return placed === bundles.length ? placed : `${placed} of ${bundles.length} placed`;
}

function creator(group) {
  return [jobLink(group.creator_job_id), group.is_detached && " (detached)"];
}

function nodeCard(node, rows) {
  const processors = Object.entries(node.resources_total).filter(([name]) => ["CPU", "GPU"].includes(name));
  const tiles = tilesOn(node.node_id, rows);
  return card(
    nodeLink(node.node_id),
    h("span.soft", shape(Object.fromEntries(processors))),
    labels(node.labels),
    tiles.length ? h(".devices", tiles) : h("p.soft", "No bundles"),
  );
}

/** Bundles without a node have "" as its id. */
function tilesOn(nodeId, rows) {
  return rows.flatMap((group) => {
    const bundles = group.bundles.filter((bundle) => bundle.node_id === nodeId);
    return bundles.map((bundle) => tile(group, bundle));
  });
}

function tile(group, bundle) {
  const isPlaced = Boolean(bundle.node_id);
  return h(
    `.bundle.${group.tone}.${isPlaced ? "" : "unplaced"}`,
    { title: isPlaced && `${percent(bundle.used)} in use` },
    h("span", h("b", title(group)), ` #${bundle.bundle_id.bundle_index}`),
    h("span.soft", shape(bundle.unit_resources)),
    isPlaced && meter(bundle.used, group.tone),
  );
}
