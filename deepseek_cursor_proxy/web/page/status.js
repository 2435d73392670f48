// Model names and errors come from strangers, so everything is set as text, never as HTML.
"use strict";

const byId = (id) => document.getElementById(id);
const count = (number) => number.toLocaleString("en-US");
const dollars = (amount) => "$" + amount.toFixed(amount === 0 || amount >= 0.1 ? 2 : 4);
const share = (part, whole) => (whole ? `${((100 * part) / whole).toFixed(1)}%` : "–");
const sum = (rows, figure) => rows.reduce((total, row) => total + row[figure], 0);

function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function showTunnel({ kind, state, problem }) {
  const words = {
    open: `The ${kind} tunnel is open.`,
    starting: `The ${kind} tunnel is starting.`,
    off: "No tunnel: only programs on this machine can use this address. Cursor needs a public one.",
  };
  byId("tunnel").textContent = problem ? `No public URL for Cursor: ${problem}` : words[state];
  byId("tunnel").className = problem ? "bad" : state === "open" ? "good" : "quiet";
}

function showToday(state) {
  const rows = state.usage.filter((row) => row.day === state.today);
  const hits = sum(rows, "cache_hit_tokens");
  const input = hits + sum(rows, "cache_miss_tokens");
  const unpriced = sum(rows, "unpriced");
  byId("cost").textContent = unpriced && !sum(rows, "cost_usd") ? "–" : dollars(sum(rows, "cost_usd"));
  byId("cost-note").textContent =
    `Estimated from prices of ${state.prices_as_of}` + (unpriced ? `; ${count(unpriced)} without a price` : "");
  byId("hit-rate").textContent = share(hits, input);
  byId("tokens").textContent = `${count(input)} tokens in, ${count(sum(rows, "output_tokens"))} out`;
  byId("requests").textContent = count(sum(rows, "requests"));
  byId("turns").textContent =
    `${count(sum(rows, "failed"))} failed; ${count(sum(rows, "restored"))} turns restored, ` +
    `${count(sum(rows, "missing"))} missing`;
}

function showChart(state) {
  const hasCosts = sum(state.usage, "cost_usd") > 0 || !state.usage.length;
  const [figure, format] = hasCosts ? ["cost_usd", dollars] : ["requests", count];
  const days = Array.from({ length: state.chart_days }, (_, index) => {
    const day = new Date(Date.parse(state.today) - (state.chart_days - 1 - index) * 864e5).toISOString().slice(0, 10);
    return { day, value: sum(state.usage.filter((row) => row.day === day), figure) };
  });
  const highest = Math.max(...days.map(({ value }) => value)) || 1;
  byId("chart-title").textContent = hasCosts ? "Cost by day" : "Requests by day";
  byId("chart").replaceChildren(
    ...days.map(({ day, value }) => {
      const column = element("div");
      const bar = element("div", "", "bar");
      bar.style.height = `${(70 * value) / highest}%`;
      column.append(element("span", value ? format(value) : ""), bar, element("span", day.slice(5)));
      return column;
    }),
  );
}

function requestRows(request) {
  const [hits, misses, output] = request.tokens;
  const tone = request.status === 200 ? "good" : request.status === 499 ? "quiet" : "bad";
  const ifAnswered = (text) => (hits + misses + output ? text : "–");
  const row = element("tr");
  row.append(
    element("td", new Date(request.started_at * 1000).toLocaleTimeString()),
    element("td", request.subject),
    element("td", request.status === 499 ? "stopped" : request.status, tone),
    element("td", `${request.seconds.toFixed(1)} s`),
    element("td", ifAnswered(count(hits + misses))),
    element("td", share(hits, hits + misses)),
    element("td", ifAnswered(count(output))),
    element("td", request.restored + (request.missing ? ` (${request.missing} missing)` : "")),
    element("td", request.cost_usd ? dollars(request.cost_usd) : "–"),
  );
  if (!request.remarks) return [row];
  const remarks = element("tr", "", "remarks");
  remarks.append(element("td"), element("td", request.remarks, tone === "bad" ? "bad" : "quiet"));
  remarks.lastChild.colSpan = 8;
  return [row, remarks];
}

function show(state) {
  byId("version").textContent = `${state.version} · ${state.backend} backend`;
  byId("base-url").textContent = state.base_url;
  showTunnel(state.tunnel);
  showToday(state);
  showChart(state);
  byId("no-requests").hidden = state.recent.length > 0;
  byId("recent").hidden = state.recent.length === 0;
  byId("recent").tBodies[0].replaceChildren(...state.recent.flatMap(requestRows));
}

let shown = "";

async function refresh() {
  try {
    const response = await fetch("/status.json");
    const text = await response.text();
    if (!response.ok) throw new Error(text);
    if (text !== shown) show(JSON.parse(text)); // Redrawing would clear what the user has selected.
    shown = text;
    byId("offline").hidden = true;
  } catch {
    byId("offline").hidden = false;
  }
  setTimeout(refresh, 2000);
}

byId("copy").addEventListener("click", async ({ target }) => {
  try {
    await navigator.clipboard.writeText(byId("base-url").textContent);
    target.textContent = "Copied";
  } catch {
    getSelection().selectAllChildren(byId("base-url"));
    target.textContent = "Selected";
  }
  setTimeout(() => (target.textContent = "Copy"), 1500);
});

refresh();
