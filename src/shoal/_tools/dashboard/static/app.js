// Opens the page that the URL names, and refreshes it at intervals. Whenever what is shown is no
// longer current, it says so.

import { ApiError, get } from "./api.js";
import { h, svg, update } from "./dom.js";
import { dateTime } from "./format.js";
import { PAGES } from "./pages/index.js";
import { notice } from "./parts.js";
import { setUpTheme } from "./theme.js";
import { currentPage, currentParams, href } from "./url.js";

const REFRESH_MS = 2000;
const LONGEST_WAIT_MS = 15_000; // Between the refreshes of a costly page.
const SLOW_MS = 6000; // An answer that takes longer is called late.
const REST_FACTOR = 8; // How much longer than a refresh took the next one waits.

const body = document.querySelector("#page");
const heading = document.querySelector("h1");
const liveButton = document.querySelector("#live");

let visit; // {name, page, params} of the URL. It is replaced whenever the URL changes.
let shown = null; // {at, notices} of the data on the screen.
let problem = null; // {text, status} of the latest refresh, if that failed or is late.
let isPaused = false;
let timer;

function route() {
  if (!PAGES.has(currentPage())) history.replaceState(null, "", href("overview"));
  const previous = visit;
  visit = { name: currentPage(), page: PAGES.get(currentPage()), params: currentParams() };
  if (visit.name !== previous?.name || visit.params.id !== previous.params.id) openPage();
  refresh();
}

function openPage() {
  const { name, page } = visit;
  document.title = `${page.title} · Shoal`;
  heading.textContent = page.title;
  document.querySelector("#subtitle").textContent = page.subtitle ?? "";
  update(document.querySelector("nav"), menu(page.parent ?? name));
  document.querySelector("nav [aria-current]")?.scrollIntoView({ block: "nearest" });
  if (body.contains(document.activeElement)) heading.focus(); // The link that led here is removed.
  body.replaceChildren(h("p.loading.soft", "Loading…"));
  scrollTo(0, 0);
  shown = null;
  showStatus();
}

function menu(currentName) {
  const listed = [...PAGES].filter(([, page]) => page.icon);
  return listed.map(([name, page]) => {
    const icon = svg("svg", { viewBox: "0 0 16 16", "aria-hidden": "true" }, svg("path", { d: page.icon }));
    return h("a", { href: href(name), "aria-current": name === currentName && "page" }, icon, page.title);
  });
}

function isHeld() {
  return isPaused || !getSelection().isCollapsed;
}

function refreshUnlessHeld() {
  if (isHeld() || document.hidden) timer = setTimeout(refreshUnlessHeld, REFRESH_MS / 4);
  else refresh({ mayBeHeld: true });
}

async function refresh({ mayBeHeld = false } = {}) {
  const wanted = visit;
  const began = performance.now();
  clearTimeout(timer);
  timer = setTimeout(reportLateness, SLOW_MS);
  let waitMs = REFRESH_MS;
  try {
    const data = await wanted.page.load(wanted.params);
    if (wanted !== visit) return;
    if (!(mayBeHeld && isHeld())) draw(data);
    problem = null;
    // A costly page is asked for less often, to spare the programs that have to answer.
    const restMs = Math.min(LONGEST_WAIT_MS, REST_FACTOR * (performance.now() - began));
    waitMs = Math.max(wanted.page.refreshMs ?? REFRESH_MS, restMs);
  } catch (error) {
    if (wanted !== visit) return;
    problem = problemOf(error);
  }
  showStatus();
  clearTimeout(timer);
  timer = setTimeout(refreshUnlessHeld, waitMs);
}

function draw(data) {
  update(body, visit.page.render(data, visit.params));
  shown = { at: Date.now(), notices: data.notices ?? [] };
}

function reportLateness() {
  problem ??= { text: "The cluster is slow to answer.", status: "Slow" };
  showStatus();
}

function problemOf(error) {
  if (!(error instanceof ApiError)) {
    reportError(error);
    return { text: `This page could not be drawn: ${error.message}`, status: "Error" };
  }
  const isOffline = error.status === 0 || error.status > 500;
  return { text: error.message, status: isOffline ? "Offline" : "Error" };
}

function showStatus() {
  const notices = (shown?.notices ?? []).map((text) => notice(text));
  if (problem) {
    const age = shown ? ` What is shown is from ${dateTime(shown.at)}.` : "";
    notices.unshift(notice([problem.text, age, problem.status === "Error" && resetLink()], "bad"));
    showLiveButton(problem.status, "bad");
  } else if (isHeld() && shown) {
    showLiveButton(`Paused at ${dateTime(shown.at)}`, "idle");
  } else {
    showLiveButton("Live", "good");
  }
  update(document.querySelector("#notices"), notices);
  body.classList.toggle("stale", problem !== null);
}

/** A parameter that the server refuses may have no control on the screen. */
function resetLink() {
  const { id, ...others } = visit.params;
  const link = h("a", { href: href(visit.name, { id }) }, "Open it without filters.");
  return Object.keys(others).length > 0 && [" ", link];
}

function showLiveButton(text, tone) {
  liveButton.textContent = text;
  liveButton.className = tone;
}

async function showAbout() {
  try {
    const { address, version } = await get("about");
    document.querySelector("#address").textContent = address;
    document.querySelector("#version").textContent = `Shoal ${version}`;
  } catch {
    setTimeout(showAbout, REFRESH_MS); // The page's own refresh reports the problem.
  }
}

liveButton.onclick = () => {
  isPaused = !isPaused;
  showStatus();
};
document.querySelector("#skip").onclick = () => heading.focus();
document.addEventListener("selectionchange", showStatus);
addEventListener("hashchange", route);
history.replaceState(null, "", location.pathname + location.hash); // The token is in a cookie now.
setUpTheme(document.querySelector("#theme"));
route();
showAbout();
