// The accounts: their weights and quotas, what each holds now, and what it has used.

import { get } from "../api.js";
import { h } from "../dom.js";
import { duration, number, percent, shape } from "../format.js";
import { card, empty, meter } from "../parts.js";
import { table } from "../table.js";
import { href } from "../url.js";

function jobsOf(row, title, state) {
  return h("a", { href: href("jobs", { account: row.name, state }) }, title);
}

function weight(row) {
  const isLowered = row.effective_weight < row.weight;
  return [number(row.weight), isLowered && h("span.soft", ` (now ${number(row.effective_weight)})`)];
}

function numbers(title, field, cell = (row) => number(row[field])) {
  return { title, cell, kind: "number", sortBy: (row) => row[field] };
}

/** For rows with `held`, `is_waiting`, `share`, `due` and `quota`: those of accounts and of jobs. */
export const SHARE_COLUMNS = [
  {
    title: "Holds",
    cell: (row) => [
      shape(row.held) || h("span.soft", "Nothing"),
      row.is_waiting && h("span.toned.warn", ", wants more"),
    ],
  },
  numbers("Share now", "share", (row) => percent(row.share)),
  { title: "", cell: (row) => meter(row.share, "accent", row.due) },
  numbers("Due by weight", "due", (row) => row.due != null && percent(row.due)),
  numbers("Weight", "weight", weight),
  { title: "Quota", cell: (row) => shape(row.quota) || h("span.soft", "None") },
];

const COLUMNS = [
  { title: "Account", cell: (row) => jobsOf(row, row.name || "(none)"), sortBy: (row) => row.name },
  ...SHARE_COLUMNS,
  numbers("Queued jobs", "queued_jobs", (row) => jobsOf(row, number(row.queued_jobs), "PENDING")),
  numbers("Past CPU hours", "past_cpu_hours"),
  numbers("Past GPU hours", "past_gpu_hours"),
];

export const accounts = {
  title: "Accounts",
  subtitle: "Who may use how much. A share is of the resource that an account holds most of.",
  icon: "M8 8a2.75 2.75 0 1 0 0-5.5a2.75 2.75 0 0 0 0 5.5M2.5 13.5c0-2 2.5-3.5 5.5-3.5s5.5 1.5 5.5 3.5",
  load: () => get("accounts"),
  render({ rows, half_life_s }) {
    if (!rows.length) {
      const hint = "An account appears here once it has work, a weight or a quota.";
      return card("", null, empty("No account is in use", hint, "shoal account set lab --weight 2"));
    }
    const fading = h("span.soft", `Past use fades with a half-life of ${duration(half_life_s)}.`);
    return card("Accounts", fading, table(COLUMNS, rows));
  },
};
