// The URL says which page is open and how it is filtered and sorted: #/tasks?state=FAILED.
// So a reload, a bookmark or a link sent to a colleague shows the same.

export function queryString(params) {
  const given = Object.entries(params).filter(([, value]) => value);
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

export function href(page, params = {}) {
  return `#/${page}${queryString(params)}`;
}

export function currentPage() {
  return location.hash.slice(2).split("?")[0];
}

export function currentParams() {
  const start = location.hash.indexOf("?");
  return start < 0 ? {} : Object.fromEntries(new URLSearchParams(location.hash.slice(start)));
}

/** The link to this page with some parameters changed. An empty value removes one. */
export function hrefWith(changes) {
  return href(currentPage(), { ...currentParams(), ...changes });
}

/** Loads this page again with some parameters changed, and adds no step to the browser's history. */
export function changeParams(changes) {
  location.replace(hrefWith(changes));
}
