// Model names and errors come from strangers, so everything is set as text, never as HTML.
"use strict";

const REFRESH_MS = 1000;
const PATIENCE_MS = 4000; // A suspended proxy accepts the connection, but never answers.

const SECRET = "page-secret";
const RECENT_SECONDS = 24 * 3600; // An older chat's row no longer says how full it is.
const NEARLY_FULL = 0.85;
const SHOWN_ALLOWANCE = 0.5; // From this share on, the tunnel's month has a card.

const byId = (id) => document.getElementById(id);
const count = (number) => number.toLocaleString("en-US");
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const dollars = (amount) => "$" + amount.toFixed(amount === 0 || amount >= 0.1 ? 2 : 4);
const share = (part, whole) => (whole ? `${((100 * part) / whole).toFixed(1)}%` : "–");
const sum = (rows, figure) => rows.reduce((total, row) => total + (row[figure] ?? 0), 0);
const sentence = (text) => text[0].toUpperCase() + text.slice(1);
const dayName = (date) => date.toLocaleDateString("en-US", { month: "short", day: "numeric" });
const percent = (part) => `${Math.floor(100 * part)}%`;
const megabytes = (bytes) => `${(bytes / 1e6).toLocaleString("en-US", { maximumFractionDigits: bytes < 1e7 ? 1 : 0 })}\u00a0MB`;
const totalOf = (rows) => Object.fromEntries(["cost_usd", "unpriced", "estimated"].map((name) => [name, sum(rows, name)]));
const costOf = (row) => (row.unpriced && !row.cost_usd ? "no price" : (row.estimated ? "~" : "") + dollars(row.cost_usd));

/** A time of day, with its date unless that is today's. */
function when(seconds, timeStyle = "medium") {
  const date = new Date(seconds * 1000);
  const time = date.toLocaleTimeString("en-GB", { timeStyle });
  return date.toDateString() === new Date().toDateString() ? time : `${dayName(date)}, ${time}`;
}

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

/** Leaves equal content alone, because a redraw would clear the user's selection and focus. */
function fill(place, ...children) {
  const [target, fresh] = [typeof place === "string" ? byId(place) : place, element("div", "", ...children)];
  if (target.drawn !== fresh.innerHTML) {
    target.drawn = fresh.innerHTML;
    target.replaceChildren(...fresh.childNodes);
  }
}

function say(id, tone, text) {
  fill(id, ...prose(text));
  byId(id).className = tone;
}

/** `columns` maps each heading to its class. A row has `cells`, and may have `remarks` as [tone, text]. */
function table(name, columns, rows) {
  const headings = Object.keys(columns);
  const body = rows.flatMap(({ cells, remarks = [] }) => [
    element("tr", "", ...cells.map((content, index) => {
      const cell = element("td", columns[headings[index]], content);
      cell.dataset.label = headings[index];
      return cell;
    })),
    ...remarks.filter(([, text]) => text).map(([tone, text]) =>
      element("tr", "remark", Object.assign(element("td", tone, ...prose(text)), { colSpan: headings.length }))),
  ]);
  const head = element("tr", "", ...headings.map((heading) => element("th", columns[heading], heading)));
  const node = element("table", "", element("thead", "", head), element("tbody", "", ...body));
  node.setAttribute("aria-label", name);
  return node;
}

function copyable(text) {
  const code = element("code", "", text);
  const button = element("button", "", "Copy");
  button.setAttribute("aria-label", `Copy ${text}`);
  button.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(text);
      button.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(code);
      button.textContent = "Selected";
    }
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
  return element("div", "copyable", code, button);
}

const lastFromCursor = (state) => state.running.find((one) => one.client === "Cursor") ?? state.last_from_cursor;
const hasFailed = (request) => request.ending === "failed" || request.ending === "refused";
const hasNewUrl = (state) => state.notices.some((notice) => notice.kind === "new_url");

/** Text in which commands are code, and only the addresses that the proxy vouches for are links. */
function prose(text, links = []) {
  return text.split(/(`[^`]+`|https:\/\/[\w./?=&%-]*[\w/])/).map((piece, index) => {
    if (links.includes(piece)) return Object.assign(element("a", "", piece), { href: piece, target: "_blank", rel: "noreferrer" });
    return index % 2 && piece[0] === "`" ? element("code", "", piece.slice(1, -1)) : piece;
  });
}

/** The proxy decides its state. Only the `obstacle` that keeps it from the page is for the page to see. */
function showState(state, obstacle) {
  const notices = obstacle ? [obstacle] : state.notices;
  fill("notices", ...notices.map(({ tone, title, advice, links }) =>
    element("p", `notice ${tone}`, element("b", "", `${title}. `), element("span", "", ...prose(advice, links)))));
  const { tone, words } = obstacle ? { tone: obstacle.tone, words: obstacle.title } : state.state;
  say("state", tone, words);
  document.title = `${words} – deepseek-cursor-proxy`;
  document.body.classList.toggle("is-stale", Boolean(obstacle));
}

function contact(state) {
  if (!state.is_for_cursor) return ["quiet", ""];
  // What went wrong is for the notices to say, since they go when its cause does.
  const last = lastFromCursor(state);
  if (last) return [hasFailed(last) ? "quiet" : "good", `Cursor last reached the proxy at ${when(last.started_at)}.`];
  if (state.cursor_arrived_at) return ["quiet", `Cursor last reached the proxy at ${when(state.cursor_arrived_at, "short")}.`];
  // A request that is refused before its body is read may come from Cursor without saying so.
  const outside = state.recent.find((one) => one.is_chat && !one.is_local);
  if (outside?.ending === "refused") return ["quiet", `A request from outside was refused at ${when(outside.started_at)}.`];
  return ["quiet", "Cursor has not reached the proxy yet."];
}

function tunnelWords(state, silence) {
  const { kind, state: phase } = state.tunnel;
  if (silence) return ["bad", "Unknown, because the proxy does not answer."];
  if (phase === "open") return ["good", `The ${kind} tunnel is open.`];
  if (phase !== "off") {
    const why = `The ${kind} tunnel is ${phase === "starting" ? "starting" : "down"}, so there is no Base URL for Cursor now.`;
    return ["warn", `${why} Programs on this machine can use ${state.local_url}.`];
  }
  if (!state.is_for_cursor) return ["quiet", "The proxy runs no tunnel."];
  const advice = `Cursor refuses a local address: run ${state.commands.setup}, or enter your own tunnel's URL.`;
  return ["quiet", `The proxy runs no tunnel, so this address is for programs on this machine. ${advice}`];
}

function showSetup(state, silence) {
  const isForCursor = state.is_for_cursor;
  const labels = isForCursor
    ? ["Set up Cursor", "In Cursor, open Settings > Models and its API Keys section, enter these, and switch both fields on. Then pick the model in a chat.",
      "Add a custom model", "OpenAI API Key", "Override OpenAI Base URL"]
    : ["Set up your client", "Enter these in any client that speaks OpenAI's chat API.", "Model", "API key", "Base URL"];
  ["setup-title", "setup-where", "model-label", "key-label", "url-label"].forEach((id, index) => fill(id, labels[index]));
  fill("model-note", ...prose(`${sentence(state.model_hint)}.`));
  fill("models", ...state.models.map(copyable));
  fill("api-key", ...prose(sentence(state.api_key)));
  fill("base-url", state.base_url && !silence ? copyable(state.base_url) : "");
  say("tunnel", ...tunnelWords(state, silence));
  const month = state.tunnel_month;
  fill("month", month?.requests ? `This month it has carried ${megabytes(month.bytes)} in ${plural(month.requests, "request")}.` : "");
  say("contact", ...contact(state));
  const isFirstDraw = byId("setup").hidden; // Then the guide is open, unless the set-up is known to work.
  const isKnownToWork = state.cursor_arrived_at ? !hasFailed(lastFromCursor(state) ?? {})
    : state.recent.some((one) => one.ending === "answered");
  if (isFirstDraw) Object.assign(byId("setup"), { hidden: false, open: !isKnownToWork });
  if (hasNewUrl(state) && !hadNewUrl) byId("setup").open = true;
  hadNewUrl = hasNewUrl(state);
}

function costNote(state, rows) {
  const [estimated, unpriced] = [sum(rows, "estimated"), sum(rows, "unpriced")];
  return [
    `As reported, or at the prices of ${state.prices_as_of.replaceAll("-", "\u2011")}.`,
    estimated && `~ marks ${plural(estimated, "request")} with estimated tokens.`,
    unpriced && `${plural(unpriced, "request")} without a price.`,
  ].filter(Boolean).join(" ");
}

/** The budget and the balances are shown before the first request too. */
function showWhatIsLeft(state) {
  const { limit_usd: limit, warning_share: warningShare } = state.budget;
  const card = (title, figure, ...rest) => element("section", "card", element("h2", "", title), element("p", "figure", figure), ...rest);
  const gauge = (used) => {
    const track = element("div", `track ${used >= 1 ? "bad" : used >= warningShare ? "warn" : ""}`, element("div", "bar"));
    track.style.setProperty("--share", Math.min(used, 1));
    return track;
  };
  const cards = state.balances.map(({ provider, amount, read_at: at }) =>
    card(`Balance at ${provider}`, amount, element("p", "quiet", `As of ${when(at, "short")}.`)));
  if (limit && !state.store_problem) {
    const used = state.spent_today_usd / limit;
    cards.unshift(card("Budget left today", dollars(Math.max(limit - state.spent_today_usd, 0)), gauge(used),
      element("p", "quiet", `${percent(used)} of ${dollars(limit)} is used.`)));
  }
  if (state.allowance_used >= SHOWN_ALLOWANCE) {
    cards.push(card("ngrok this month", megabytes(state.tunnel_month.bytes), gauge(state.allowance_used),
      element("p", "quiet", `${percent(state.allowance_used)} of the free plan.`)));
  }
  fill("left", ...cards);
}

function showToday(state) {
  const rows = state.usage.filter((row) => row.day === state.today);
  const total = (figure) => sum(rows, figure);
  fill("cost", costOf(totalOf(rows)));
  fill("cost-note", costNote(state, rows));

  const losses = state.periods.today.cache_losses;
  const lost = totalOf(losses);
  fill("lost", lost.unpriced && !lost.cost_usd ? count(sum(losses, "requests")) : costOf(lost));
  fill("lost-note", losses.length
    ? `${count(sum(losses, "tokens"))} tokens were paid for again, in ${plural(sum(losses, "requests"), "request")}.`
    : "No chat is known to have paid for its history twice.");

  const input = total("cache_hit_tokens") + total("cache_miss_tokens");
  fill("hit-rate", input ? `, ${share(total("cache_hit_tokens"), input)} cache hits` : "");
  fill("tokens", `${count(input)} tokens in, and ${count(total("output_tokens"))} out.`);

  const refused = total("refused") ? ` (${count(total("refused"))} refused by the proxy)` : "";
  fill("requests", plural(total("requests"), "request"));
  fill("endings", `${count(total("failed"))} failed${refused}, ${count(total("stopped"))} stopped.`);
  fill("turns", `${plural(total("restored"), "turn")} restored, ${count(total("missing"))} missing.`);
}

function showChart(state) {
  const hasCosts = sum(state.usage, "cost_usd") > 0 || !sum(state.usage, "unpriced");
  const days = Array.from({ length: state.chart_days }, (_, index) => {
    const age = state.chart_days - 1 - index;
    const day = new Date(Date.parse(state.today) - age * 864e5).toISOString().slice(0, 10);
    const rows = state.usage.filter((row) => row.day === day);
    return { day, age, value: sum(rows, hasCosts ? "cost_usd" : "requests"), unpriced: hasCosts && sum(rows, "unpriced") };
  });
  const highest = Math.max(...days.map(({ value }) => value)) || 1;
  byId("by-day").hidden = days.every(({ value, unpriced }) => !value && !unpriced);
  fill("chart-title", hasCosts ? "Cost by day" : "Requests by day");
  fill("chart-total", `${hasCosts ? costOf(totalOf(state.usage)) : count(sum(state.usage, "requests"))} in ${state.chart_days} days`);
  fill("chart", ...days.map(({ day, age, value, unpriced }) => {
    const date = Object.assign(element("time", "", age ? dayName(new Date(`${day}T12:00`)) : "Today"), { dateTime: day });
    const amount = value ? (hasCosts ? dollars : count)(value) : "";
    const words = [amount, unpriced && "no price"].filter(Boolean).join(" + ");
    const track = element("div", "track", element("div", "bar"), element("span", "", words));
    track.style.setProperty("--share", value / highest);
    return element("li", value ? "used" : unpriced ? "unpriced" : "", date, track);
  }));
}

/** What a chat's lost caches have cost, and what was most to blame. */
function lostWords(chat, state) {
  if (!chat.lost_tokens) return "";
  const amount = chat.lost_usd ? dollars(chat.lost_usd) : plural(chat.lost_tokens, "token");
  const [worst, ...others] = chat.cache_losses;
  return worst ? `${amount} extra${others.length ? ", mostly" : ""} for ${state.causes[worst.cause].brief}` : `${amount} extra`;
}

/** One line that opens. It is redrawn in place, so it stays open and keeps the focus while its figures change. */
function chatRow(chat, state) {
  const id = `chat-${chat.chat}`;
  const row = byId(id) ?? Object.assign(element("details", "chat", element("summary"), element("div")), { id });
  const kind = state.kinds[chat.kind];
  const full = chat.context_window && chat.context_tokens / chat.context_window;
  const mayGoOn = !kind && Date.now() / 1000 - chat.last_at < RECENT_SECONDS;
  fill(row.firstChild,
    element("span", "name", kind ? element("span", "quiet kind", sentence(kind)) : "", " ",
      element("bdi", "", chat.title ?? (kind ? chat.chat : `Chat ${chat.chat}`)), " ", element("bdi", "quiet", chat.folder ?? "")),
    element("span", "warn lost", lostWords(chat, state)),
    element("span", `${full >= NEARLY_FULL ? "warn" : "quiet"} full`, full && mayGoOn ? `${percent(Math.max(full, 0.01))} full` : ""),
    element("span", "quiet when", when(chat.last_at, "short")),
    element("b", "cost", costOf(chat)));
  const facts = [
    ...chat.costs.map((part) => [part.provider || "Model", `${costOf(part)} ${part.model}`]),
    ["Efforts", chat.efforts.join(", ")],
    ["Client", chat.client],
    ["Steps", `${count(chat.steps)}, from ${when(chat.started_at, "short")}`],
    ["Context", full && `${count(chat.context_tokens)} of ${plural(chat.context_window, "token")}`],
    ["Hit rate", chat.cache_hit_rate !== null && share(chat.cache_hit_rate, 1)],
    ["In the log", `chat=${chat.chat}`],
  ];
  fill(row.lastChild,
    element("dl", "", ...facts.filter(([, text]) => text).map(([name, text]) =>
      element("div", "", element("dt", "quiet", name), element("dd", "", text)))),
    ...chat.cache_losses.map((loss) => element("p", "",
      element("b", "warn", loss.cost_usd ? dollars(loss.cost_usd) : plural(loss.tokens, "token")),
      ` for ${plural(loss.requests, "lost cache")}: ${state.causes[loss.cause].words}.`)));
  return row;
}

/** Pairs of a field's value and the rows that have it, with the most expensive first. */
function costliestBy(field, rows) {
  const values = [...new Set(rows.map((row) => row[field]))];
  const groups = values.map((value) => [value, rows.filter((row) => row[field] === value)]);
  return groups.sort(([, one], [, other]) => sum(other, "cost_usd") - sum(one, "cost_usd"));
}

/** With one model, its cost is the total, which is shown already. */
function showProviders(usage) {
  const rows = usage.filter((row) => row.cost_usd || row.unpriced);
  const hasSeveral = new Set(rows.map((row) => `${row.provider} ${row.model}`)).size > 1;
  fill("providers", ...costliestBy("provider", hasSeveral ? rows : []).map(([provider, own]) => {
    const models = costliestBy("model", own);
    const prefix = `${provider.toLowerCase()}/`;
    const parts = models.map(([model, days]) =>
      (model.startsWith(prefix) ? model.slice(prefix.length) : model) + (models.length > 1 ? ` ${costOf(totalOf(days))}` : ""));
    return element("li", "", element("b", "", `${provider || "Other"} ${costOf(totalOf(own))}`), " ", element("span", "quiet", parts.join(", ")));
  }));
}

function showSpending(state) {
  byId("spending").hidden = !state.periods.all.chats.length;
  const today = state.usage.filter((row) => row.day === state.today);
  fill("today-total", `Today, ${costOf(totalOf(today))}`);
  fill("all-days", `Last ${state.chart_days} days, ${costOf(totalOf(state.usage))}`);
  const period = document.querySelector("#period :checked").value;
  showProviders(period === "today" ? today : state.usage);
  const { chats, chat_count: total, cache_losses: losses } = state.periods[period];
  const rows = chats.map((chat) => chatRow(chat, state));
  if (rows.length !== byId("chats").children.length || rows.some((row, index) => row !== byId("chats").children[index])) {
    const focused = document.activeElement;
    byId("chats").replaceChildren(...rows);
    focused.focus({ preventScroll: true });
  }
  fill("chat-count", !total ? "No chat has used any tokens in this period."
    : total > chats.length ? `The ${chats.length} most expensive of ${count(total)} chats.` : `${plural(total, "chat")}.`);
  Object.assign(byId("more"), { hidden: !wantsAllChats && total <= chats.length, textContent: wantsAllChats ? "Show fewer" : "Show all" });
  fill("titles", ...(state.has_titles ? [] : prose(`To name chats by their first words, run ${state.commands.titles}.`)));
  byId("causes").hidden = !losses.length;
  const lossColumns = { "Why the context cache was lost": "wide", Requests: "", Tokens: "", "Extra cost": "" };
  fill("losses", !losses.length ? "" : table("Lost caches by cause", lossColumns, losses.map((loss) => ({
    cells: [sentence(state.causes[loss.cause].words), count(loss.requests), count(loss.tokens), costOf(loss)],
  }))));
}

const subjectOf = (request) => request.subject + (request.role ? ` (${request.role})` : "");

function showRunning(requests) {
  const columns = { Time: "text", Client: "text", Model: "wide", "Received so far": "wide", "Running for": "" };
  byId("in-progress").hidden = !requests.length;
  fill("running", table("Answers in progress", columns, requests.map((request) => ({
    cells: [when(request.started_at), request.client, subjectOf(request),
      request.waits_for ? `waiting for ${request.waits_for}` : request.characters ? plural(request.characters, "character") : "nothing yet",
      `${Math.max(0, Date.now() / 1000 - request.started_at).toFixed(0)}\u00a0s`],
  }))));
}

function finishedRow(request) {
  const [hits, misses, output] = request.tokens;
  const tone = { answered: "good", stopped: "" }[request.ending] ?? "bad";
  const figure = (text) => (request.chat ? (request.is_estimate ? "~" : "") + text : "–");
  return {
    cells: [when(request.started_at), request.client, subjectOf(request), request.chat ?? "–",
      element("span", tone, tone === "bad" ? `${request.ending} ${request.status}` : request.ending),
      `${request.seconds.toFixed(1)}\u00a0s`, figure(count(hits + misses)), figure(share(hits, hits + misses)), figure(count(output)),
      request.restored + (request.missing ? ` (${request.missing} missing)` : ""),
      request.cost_usd === null ? "no price" : figure(dollars(request.cost_usd))],
    remarks: [["warn", request.lost_cache && `${sentence(request.lost_cache)}.`], [tone === "bad" ? "bad" : "quiet", request.remarks]],
  };
}

function showRecent({ recent, running, usage }) {
  const columns = {
    Time: "text", Client: "text", Model: "wide", Chat: "text", Result: "text",
    Took: "", Input: "", "Hit rate": "", Output: "", Restored: "", Cost: "",
  };
  const none = running.length ? "None has ended yet."
    : `None since the proxy started.${usage?.length ? "" : " If you have sent one, check the Base URL in your client."}`;
  fill("recent", recent.length ? table("Recent requests", columns, recent.map(finishedRow)) : element("p", "quiet", none));
  const failed = recent.filter(hasFailed).length;
  fill("recent-count", `${recent.length ? `${count(recent.length)} listed` : "None since the start"}${failed ? `, ${count(failed)} failed` : ""}`);
  byId("activity").hidden = false;
}

let latest = null; // The proxy's last answer.
let answeredAt = 0;
let isSilent = false;
let howToGetIn = ""; // The proxy's words, while it refuses this browser.
let hadNewUrl = false;
let wantsAllChats = false;
let timer = 0;

function show() {
  const since = latest ? ` What you see is from ${when(answeredAt)}.` : "";
  const silence = isSilent && `It has stopped or is suspended. Start it again${latest ? ` with ${latest.commands.start}` : ""}, and this page will go on by itself.${since}`;
  const refusal = howToGetIn && { tone: "warn", title: "This page needs its link", advice: howToGetIn };
  showState(latest, silence ? { tone: "bad", title: "The proxy does not answer", advice: silence } : refusal);
  if (!latest) return;
  fill("version", `${latest.version} · ${latest.provider}`);
  showSetup(latest, silence);
  showRunning(silence ? [] : latest.running);
  showRecent(latest);
  showWhatIsLeft(latest);
  // A first run has no totals yet, and neither has an unreadable store.
  for (const part of document.querySelectorAll(".totals")) part.hidden = !latest.usage?.length;
  if (latest.usage?.length) [showToday, showChart, showSpending].forEach((part) => part(latest));
}

function storedSecret() {
  try {
    return localStorage.getItem(SECRET);
  } catch {
    return null; // The browser allows no storage.
  }
}

/**
 * The link's secret moves from the address to this browser's storage, so that a bookmark works and holds none.
 * A cookie would also go to every other port of this host.
 */
function keep(secret) {
  try {
    localStorage.setItem(SECRET, secret);
    history.replaceState(null, "", location.pathname);
  } catch {
    // Without storage, the secret stays in the address.
  }
}

/** An outdated link does not lock out a browser that has the present secret. */
async function ask() {
  const request = (secret) => fetch(wantsAllChats ? "/chats.json" : "/status.json",
    { headers: { Authorization: `Bearer ${secret}` }, signal: AbortSignal.timeout(PATIENCE_MS) });
  const given = location.hash.match(/^#(\w+)$/)?.[1];
  const response = given && await request(given);
  if (!response?.ok) return request(storedSecret() ?? "");
  keep(given);
  return response;
}

async function refresh() {
  try {
    const response = await ask();
    const answer = await response.json();
    if (response.ok) [latest, answeredAt, howToGetIn] = [answer, Date.now() / 1000, ""];
    else if (response.status === 403) howToGetIn = answer.error.message;
    isSilent = !response.ok && response.status !== 403;
  } catch {
    isSilent = true;
  }
  if (howToGetIn && latest) return location.reload(); // The link was renewed, so nothing more may be shown.
  clearTimeout(timer);
  timer = setTimeout(refresh, REFRESH_MS);
  show();
}

byId("more").addEventListener("click", () => {
  wantsAllChats = !wantsAllChats;
  refresh();
});
byId("period").addEventListener("change", show);
addEventListener("hashchange", refresh);
refresh();
