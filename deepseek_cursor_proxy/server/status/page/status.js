// Model names and errors come from strangers, so everything is set as text, never as HTML.
"use strict";

const REFRESH_MS = 1000;
const PATIENCE_MS = 4000; // A suspended proxy accepts the connection, but never answers.

const byId = (id) => document.getElementById(id);
const count = (number) => number.toLocaleString("en-US");
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const dollars = (amount) => "$" + amount.toFixed(amount === 0 || amount >= 0.1 ? 2 : 4);
const share = (part, whole) => (whole ? `${((100 * part) / whole).toFixed(1)}%` : "–");
const sum = (rows, figure) => rows.reduce((total, row) => total + (row[figure] ?? 0), 0);
const sentence = (text) => text[0].toUpperCase() + text.slice(1);
const dayName = (date) => date.toLocaleDateString("en-US", { month: "short", day: "numeric" });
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
      element("tr", "remark", Object.assign(element("td", tone, text), { colSpan: headings.length }))),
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
  return text.split(/(`[^`]+`|https:\/\/[\w./-]*[\w/])/).map((piece, index) => {
    if (links.includes(piece)) return Object.assign(element("a", "", piece), { href: piece, target: "_blank", rel: "noreferrer" });
    return index % 2 && piece[0] === "`" ? element("code", "", piece.slice(1, -1)) : piece;
  });
}

/** The proxy decides its state. Only its silence is for the page to see. */
function showState(state, silence) {
  const notices = silence ? [{ tone: "bad", title: "The proxy does not answer", advice: silence }] : state.notices;
  fill("notices", ...notices.map(({ tone, title, advice, links }) =>
    element("p", `notice ${tone}`, element("b", "", `${title}. `), element("span", "", ...prose(advice, links)))));
  const { tone, words } = silence ? { tone: "bad", words: notices[0].title } : state.state;
  say("state", tone, words);
  document.title = `${words} – deepseek-cursor-proxy`;
  document.body.classList.toggle("is-stale", Boolean(silence));
}

function contact(state) {
  if (!state.is_for_cursor) return ["quiet", ""];
  const last = lastFromCursor(state);
  if (last) {
    const reached = `Cursor last reached the proxy at ${when(last.started_at)}`;
    return hasFailed(last) ? ["warn", `${reached}, and got an error (${last.status}). See below.`] : ["good", `${reached}.`];
  }
  // A request that is refused before its body is read may come from Cursor without saying so.
  const outside = state.recent.find((one) => one.is_chat && !one.is_local);
  if (outside?.ending === "refused") return ["warn", `A request from outside was refused at ${when(outside.started_at)}. See below.`];
  if (state.cursor_arrived_at) return ["quiet", `Cursor last reached the proxy at ${when(state.cursor_arrived_at, "short")}.`];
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
  const advice = "Cursor refuses a local address: run `deepseek-cursor-proxy setup`, or enter your own tunnel's URL.";
  return ["quiet", `The proxy runs no tunnel, so this address is for programs on this machine. ${advice}`];
}

function showSetup(state, silence) {
  const isForCursor = state.is_for_cursor;
  const labels = isForCursor
    ? ["Set up Cursor", "In Cursor, open Settings > Models and its API Keys section, enter these, and switch both fields on. Then pick the model in a chat.",
      "Add a custom model", "OpenAI API Key", "Override OpenAI Base URL"]
    : ["Set up your client", "Enter these in any client that speaks OpenAI's chat API.", "Model", "API key", "Base URL"];
  ["setup-title", "setup-where", "model-label", "key-label", "url-label"].forEach((id, index) => fill(id, labels[index]));
  fill("model-note", `${sentence(state.model_hint)}.`);
  fill("models", ...state.models.map(copyable));
  fill("api-key", ...prose(sentence(state.api_key)));
  fill("base-url", state.base_url && !silence ? copyable(state.base_url) : "");
  say("tunnel", ...tunnelWords(state, silence));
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
  const cards = state.balances.map(({ provider, amount, days_left: days, read_at: at }) => {
    const lasts = days === null ? "" : days < 1 ? "Less than a day at this pace. " : `About ${plural(Math.round(days), "day")} at this pace. `;
    return card(`Balance at ${provider}`, amount, element("p", "quiet", `${lasts}As of ${when(at, "short")}.`));
  });
  if (limit && !state.store_problem) {
    const used = state.spent_today_usd / limit;
    const track = element("div", `track ${used >= 1 ? "bad" : used >= warningShare ? "warn" : ""}`, element("div", "bar"));
    track.style.setProperty("--share", Math.min(used, 1));
    cards.unshift(card("Budget left today", dollars(Math.max(limit - state.spent_today_usd, 0)), track,
      element("p", "quiet", `${Math.floor(100 * used)}% of ${dollars(limit)} is used.`)));
  }
  fill("left", ...cards);
}

function showToday(state) {
  const rows = state.usage.filter((row) => row.day === state.today);
  const total = (figure) => sum(rows, figure);
  fill("cost", costOf(totalOf(rows)));
  fill("cost-note", costNote(state, rows));

  const losses = state.periods.today.cache_losses;
  fill("lost", costOf(totalOf(losses)));
  fill("lost-note", losses.length
    ? `${count(sum(losses, "tokens"))} tokens were paid for again, in ${plural(sum(losses, "requests"), "request")}.`
    : "No chat is known to have paid for its history twice.");

  const input = total("cache_hit_tokens") + total("cache_miss_tokens");
  fill("hit-rate", share(total("cache_hit_tokens"), input));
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

/** One line that opens. It is redrawn in place, so it stays open and keeps the focus while its figures change. */
function chatRow(chat, state) {
  const id = `chat-${chat.chat}`;
  const row = byId(id) ?? Object.assign(element("details", "chat", element("summary"), element("div")), { id });
  const [worst] = chat.cache_losses;
  const lost = chat.lost_usd ? dollars(chat.lost_usd) : plural(chat.lost_tokens, "token");
  fill(row.firstChild,
    element("span", "name", element("bdi", "", chat.title ?? `Chat ${chat.chat}`), " ", element("bdi", "quiet", chat.folder ?? "")),
    element("span", "quiet when", when(chat.last_at, "short")),
    element("span", "warn lost", chat.lost_tokens ? `${lost} lost${worst ? `${chat.cache_losses.length > 1 ? ", mostly" : ""}: ${worst.cause.replace("_", " ")}` : ""}` : ""),
    element("b", "cost", costOf(chat)));
  const facts = {
    Models: chat.model, Efforts: chat.efforts.join(", "), Providers: chat.providers.join(", "), Client: chat.client,
    Steps: `${count(chat.steps)}, from ${when(chat.started_at, "short")}`,
    "Hit rate": share(chat.cache_hit_tokens, chat.cache_hit_tokens + chat.cache_miss_tokens), "In the log": `chat=${chat.chat}`,
  };
  fill(row.lastChild,
    element("dl", "", ...Object.entries(facts).filter(([, text]) => text).map(([name, text]) =>
      element("div", "", element("dt", "quiet", name), element("dd", "", text)))),
    ...chat.cache_losses.map((loss) => element("p", "", element("b", "warn", `${costOf(loss)} `),
      `for ${plural(loss.requests, "lost cache")}: ${state.causes[loss.cause]}.`)));
  return row;
}

function showSpending(state) {
  byId("spending").hidden = !state.periods.all.chats.length;
  const today = state.usage.filter((row) => row.day === state.today);
  fill("today-total", `Today, ${costOf(totalOf(today))}`);
  fill("all-days", `Last ${state.chart_days} days, ${costOf(totalOf(state.usage))}`);
  const { chats, chat_count: total, cache_losses: losses } = state.periods[document.querySelector("#period :checked").value];
  const rows = chats.map((chat) => chatRow(chat, state));
  if (rows.length !== byId("chats").children.length || rows.some((row, index) => row !== byId("chats").children[index])) {
    const focused = document.activeElement;
    byId("chats").replaceChildren(...rows);
    focused.focus({ preventScroll: true });
  }
  fill("chat-count", !total ? "No chat has used any tokens in this period."
    : total > chats.length ? `The ${chats.length} most expensive of ${count(total)} chats.` : `${plural(total, "chat")}.`);
  Object.assign(byId("more"), { hidden: !wantsAllChats && total <= chats.length, textContent: wantsAllChats ? "Show fewer" : "Show all" });
  fill("titles", ...(state.has_titles ? [] : prose("To name chats by their first words, run `deepseek-cursor-proxy config set chat_titles true`.")));
  byId("causes").hidden = !losses.length;
  const lossColumns = { "Why the context cache was lost": "wide", Requests: "", Tokens: "", "Extra cost": "" };
  fill("losses", !losses.length ? "" : table("Lost caches by cause", lossColumns, losses.map((loss) => ({
    cells: [sentence(state.causes[loss.cause]), count(loss.requests), count(loss.tokens), costOf(loss)],
  }))));
}

function showRunning(requests) {
  const columns = { Time: "text", Client: "text", Model: "wide", "Received so far": "wide", "Running for": "" };
  byId("in-progress").hidden = !requests.length;
  fill("running", table("Answers in progress", columns, requests.map((request) => ({
    cells: [when(request.started_at), request.client, request.subject,
      request.characters ? plural(request.characters, "character") : "nothing yet",
      `${Math.max(0, Date.now() / 1000 - request.started_at).toFixed(0)}\u00a0s`],
  }))));
}

function finishedRow(request) {
  const [hits, misses, output] = request.tokens;
  const tone = { answered: "good", stopped: "" }[request.ending] ?? "bad";
  const figure = (text) => (request.chat ? (request.is_estimate ? "~" : "") + text : "–");
  return {
    cells: [when(request.started_at), request.client, request.subject, request.chat ?? "–",
      element("span", tone, tone === "bad" ? `${request.ending} ${request.status}` : request.ending),
      `${request.seconds.toFixed(1)}\u00a0s`, figure(count(hits + misses)), figure(share(hits, hits + misses)), figure(count(output)),
      request.restored + (request.missing ? ` (${request.missing} missing)` : ""),
      request.cost_usd === null ? "no price" : figure(dollars(request.cost_usd))],
    remarks: [["warn", request.lost_cache && `${sentence(request.lost_cache)}.`], [tone === "bad" ? "bad" : "quiet", request.remarks]],
  };
}

function showRecent({ recent, running }) {
  const columns = {
    Time: "text", Client: "text", Model: "wide", Chat: "text", Result: "text",
    Took: "", Input: "", "Hit rate": "", Output: "", Restored: "", Cost: "",
  };
  const none = running.length ? "None has ended yet."
    : "None since the proxy started. If you have sent one, check the Base URL in your client.";
  fill("recent", recent.length ? table("Recent requests", columns, recent.map(finishedRow)) : element("p", "quiet", none));
  const failed = recent.filter(hasFailed).length;
  fill("recent-count", `${recent.length ? `The last ${count(recent.length)}` : "None yet"}${failed ? `, ${count(failed)} failed` : ""}`);
  // It opens by itself only if it holds what the header speaks of.
  if (byId("activity").hidden) Object.assign(byId("activity"), { hidden: false, open: Boolean(recent[0] && hasFailed(recent[0])) });
}

let latest = null; // The proxy's last answer.
let answeredAt = 0;
let isSilent = false;
let hadNewUrl = false;
let wantsAllChats = false;
let timer = 0;

function show() {
  const since = latest ? ` What you see is from ${when(answeredAt)}.` : "";
  const silence = isSilent && `It has stopped or is suspended. Start it again, and this page will go on by itself.${since}`;
  showState(latest, silence);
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

async function refresh() {
  try {
    const response = await fetch(wantsAllChats ? "/chats.json" : "/status.json", { signal: AbortSignal.timeout(PATIENCE_MS) });
    if (!response.ok) throw new Error(response.statusText);
    [latest, answeredAt, isSilent] = [await response.json(), Date.now() / 1000, false];
  } catch {
    isSilent = true;
  }
  clearTimeout(timer);
  timer = setTimeout(refresh, REFRESH_MS);
  show();
}

byId("more").addEventListener("click", () => {
  wantsAllChats = !wantsAllChats;
  refresh();
});
byId("period").addEventListener("change", show);
refresh();
