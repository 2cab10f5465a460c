// Placement groups, with their bundles drawn on the nodes.

import { get } from "../api.js";
import { h } from "../dom.js";
import { counted, nodeName, percent, shape, short } from "../format.js";
import { badge, card, empty, labels, meter } from "../parts.js";
import { table } from "../table.js";
import { href } from "../url.js";

const TONES = ["accent", "violet", "warn", "busy", "good", "bad"];
const title = (group) => group.name || short(group.placement_group_id);

const tile = ({ group, bundle }) =>
  h(`.bundle.${group.tone}.${bundle.node_id ? "" : "unplaced"}`, { title: `${percent(bundle.used)} in use` },
    h("span", h("b", title(group)), ` #${bundle.bundle_id.bundle_index}`),
    h("span.soft", shape(bundle.unit_resources)),
    bundle.node_id && meter(bundle.used, group.tone));

const COLUMNS = [
  { title: "Group", cell: (group) => [h(`i.swatch.${group.tone}`), title(group)] },
  { title: "State", cell: (group) => [badge(group.state), group.state !== "CREATED" && h("a", { href: href("waiting") }, " Why?")] },
  { title: "Strategy", cell: (group) => group.strategy, kind: "mono" },
  { title: "Bundles", cell: (group) => group.bundles.length, kind: "number" },
  { title: "Job", cell: (group) => [group.creator_job_id, group.is_detached && " (detached)"], kind: "mono" },
];

export const groups = {
  title: "Placement groups",
  subtitle: "Each bundle on its node. A bar shows how much of a bundle is in use.",
  icon: "M2 2h5v5h-5zM9 2h5v5h-5zM2 9h5v5h-5zM9 9h5v5h-5z",
  load: () => get("groups"),
  render({ groups, nodes, removed }) {
    if (!groups.length) {
      return card("", null, empty("There are no placement groups", "A group reserves resources on several nodes at once.",
        'placement_group([{"CPU": 1}] * 4, strategy="SPREAD")'));
    }
    groups.forEach((group, index) => (group.tone = TONES[index % TONES.length]));
    const bundles = groups.flatMap((group) => group.bundles.map((bundle) => ({ group, bundle })));
    const on = (id) => bundles.filter(({ bundle }) => bundle.node_id === id).map(tile);
    const size = ({ resources_total: { CPU, GPU } }) => shape({ ...(CPU && { CPU }), ...(GPU && { GPU }) });
    const unplaced = on("");
    return [
      h(".grid",
        nodes.map((node) => {
          const tiles = on(node.node_id);
          return card(nodeName(node.node_id), h("span.soft", size(node)), labels(node.labels),
            tiles.length ? h(".devices", tiles) : h("p.soft", "No bundles"));
        }),
        unplaced.length > 0 && card("Not placed", h("a", { href: href("waiting") }, "Why?"), h(".devices", unplaced))),
      card("Groups", removed > 0 && h("span.soft", `${counted(removed, "other")} removed`), table(COLUMNS, groups)),
    ];
  },
};
