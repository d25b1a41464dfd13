// The server draws every page. This script swaps in each new drawing, sends forms, and takes keys.
"use strict";

const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const byId = (id) => document.getElementById(id);
const parse = (html) => new DOMParser().parseFromString(html, "text/html");
// The path of this session, under which all its pages lie.
const home = new URL(document.baseURI).pathname;
const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);

function say(element, text) {
  element.textContent = sentence(text);
  element.hidden = !text;
}

// Changes `old` to look like `fresh`. Focus, scrolling, open folds and typed text stay as they are.
function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.matches("dialog[open]")) return;
  if (old.dataset.fragment && fresh.dataset.fragment) {
    // What it shows stays until `loadFragments` has the new version.
    old.dataset.fragment = fresh.dataset.fragment;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || name === "inert" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  morphChildren(old, fresh);
}

function morphChildren(old, fresh) {
  const wanted = new Set([...fresh.children].map((child) => child.id));
  const named = new Map();
  for (const child of [...old.children]) {
    if (child.id && wanted.has(child.id)) named.set(child.id, child);
    else if (child.id) child.remove();
  }
  let place = old.firstChild;
  for (const child of [...fresh.childNodes]) {
    const alike = place && !place.id && place.nodeName === child.nodeName ? place : null;
    const kept = child.id ? named.get(child.id) : alike;
    named.delete(child.id);
    // Moving an element would take its focus away, so what stands before it is dropped instead.
    while (kept && place !== kept && !place.id) place = dropAndGoOn(place);
    if (kept && kept === place) place = place.nextSibling;
    else old.insertBefore(kept ?? child, place);
    if (kept) morph(kept, child);
  }
  while (place) place = dropAndGoOn(place);
}

function dropAndGoOn(node) {
  const next = node.nextSibling;
  node.remove();
  return next;
}

let shownAt = 0;

function show(html, drawnAt) {
  if (drawnAt < shownAt) return;
  shownAt = drawnAt;
  const fresh = parse(html);
  const questions = () => all(".gate").map((gate) => gate.id);
  const asked = questions();
  const scrolledBack = all("[data-follows]").filter(
    (log) => log.scrollTop + log.clientHeight < log.scrollHeight - 8,
  );
  document.title = fresh.title;
  morph(byId("page"), fresh.getElementById("page"));
  // A click that was meant for one question must not land on another that has taken its place.
  questions().forEach((id, index) => id !== asked[index] && holdBack(byId(id)));
  dress(scrolledBack);
}

function holdBack(gate) {
  gate.heldUntil = Date.now() + 800;
  gate.animate({ opacity: [0.2, 1] }, 800);
}

function dress(scrolledBack = []) {
  tellTimes();
  loadFragments();
  for (const log of all("[data-follows]")) {
    if (!scrolledBack.includes(log)) log.scrollTop = log.scrollHeight;
  }
}

function loadFragments() {
  for (const holder of all("[data-fragment]")) {
    const address = holder.dataset.fragment;
    if (holder.loaded === address || holder.closest("details:not([open])")) continue;
    holder.loaded = address;
    fetch(address)
      .then((response) => (response.ok ? response.text() : Promise.reject()))
      .then((html) => holder.loaded === address && morphChildren(holder, parse(html).body))
      .catch(() => {
        holder.loaded = "";
        holder.textContent = "This could not be read. Trying again…";
        setTimeout(loadFragments, 2000);
      });
  }
}

function tellTimes() {
  const now = Date.now() / 1000;
  for (const time of all("time[data-at], time[data-since]")) {
    const { at, since } = time.dataset;
    const text = at ? relative(at - now, new Date(at * 1000)) : elapsed(Math.max(0, now - since));
    if (time.textContent !== text) time.textContent = text;
    if (at && !time.title) time.title = new Date(at * 1000).toLocaleString();
  }
}

const dayAndMonth = new Intl.DateTimeFormat("en", { month: "short", day: "numeric" });

function relative(seconds, date) {
  const minutes = Math.round(Math.abs(seconds) / 60);
  if (minutes < 1) return seconds > 5 ? "in a moment" : "just now";
  if (minutes >= 48 * 60) return dayAndMonth.format(date);
  const length = minutes < 90 ? `${minutes} min` : `${Math.round(minutes / 60)} h`;
  return seconds > 0 ? `in ${length}` : `${length} ago`;
}

function elapsed(seconds) {
  const [h, min, s] = [seconds / 3600, (seconds / 60) % 60, seconds % 60].map(Math.floor);
  const two = (number) => String(number).padStart(2, "0");
  return h ? `${h} h ${two(min)} min` : min ? `${min} min ${two(s)} s` : `${s} s`;
}

let events = null;
let retry = 0;

// A browser allows six connections to a host, so a page that is out of sight gives its own up.
function listen() {
  events?.close();
  clearTimeout(retry);
  if (document.hidden || !byId("page").hasAttribute("data-live")) return;
  const stale = (why) => say(byId("outage"), `Reconnecting. This page may be out of date: ${why}`);
  events = new EventSource(location.pathname + location.search);
  events.addEventListener("page", (event) => {
    const { html, drawn_at } = JSON.parse(event.data);
    say(byId("outage"), "");
    show(html, drawn_at);
    if (!byId("page").hasAttribute("data-live")) events.close();
  });
  events.addEventListener("outage", (event) => stale(JSON.parse(event.data).reason));
  events.addEventListener("refused", () => location.reload());
  events.addEventListener("error", async () => {
    stale("the dashboard does not answer");
    if (events.readyState !== EventSource.CLOSED) return;
    retry = setTimeout(listen, 1000);
    const answer = await fetch(location.href, { method: "HEAD" }).catch(() => null);
    if (answer?.status === 401) location.reload();
  });
}

let loads = 0;

// Shows another state of the same page, such as a filter or an open node, without a jump.
async function load(address, remember) {
  const mine = ++loads;
  const response = await fetch(address).catch(() => null);
  const html = await response?.text();
  if (mine !== loads) return;
  if (!response?.ok) {
    const reason = html && parse(html).getElementById("error")?.textContent;
    if (reason) say(byId("refusal"), reason);
    else location.assign(address);
    return;
  }
  say(byId("refusal"), "");
  if (remember && address !== location.href) history[remember](null, "", address);
  show(html, Math.max(shownAt, Number(response.headers.get("x-drawn-at"))));
  listen();
  return true;
}

async function go(address) {
  if (await load(address, "pushState")) byId("filters")?.reset();
}

async function filter(form, isTyping) {
  const given = [...new FormData(form)].filter(([, value]) => value);
  const address = new URL(form.getAttribute("action"), document.baseURI);
  address.search = new URLSearchParams(given);
  if (isTyping) await load(address.href, "replaceState");
  else await go(address.href);
}

async function post(address, fields) {
  const headers = { "content-type": "application/json", "x-proof": localStorage[home] ?? "" };
  const response = await fetch(address, { method: "POST", headers, body: JSON.stringify(fields) });
  const answer = await response.json().catch(() => ({ error: `HTTP status ${response.status}` }));
  if (answer.error) throw new Error(answer.error);
  return answer;
}

async function send(form, button) {
  if (Date.now() < form.closest(".gate")?.heldUntil) return;
  const data = new FormData(form, button);
  const fields = Object.fromEntries([...data.keys()].map((key) => [key, data.getAll(key).join()]));
  form.inert = true;
  try {
    const answer = await post(form.getAttribute("action"), fields);
    if (answer.location) return location.assign(answer.location);
    if (answer.proof) {
      rememberSession(answer.home, answer.proof);
      return goToOwnSession();
    }
    form.closest("dialog")?.close();
    form.reset();
    await load(location.href);
  } catch (error) {
    // An open dialog covers the rest of the page, so it has its own place for this.
    const inDialog = form.closest("dialog[open]")?.querySelector("output");
    say(inDialog ?? byId("refusal"), error.message);
  } finally {
    form.inert = false;
    if (document.activeElement === document.body) button?.focus();
  }
}

function step(direction) {
  const items = all("#main a.item, #graph a").filter((item) => item.getClientRects().length);
  let index = items.indexOf(document.activeElement);
  if (index < 0) index = items.findIndex((item) => item.matches(".selected, :has(.selected)"));
  items[Math.max(0, Math.min(items.length - 1, index + direction))]?.focus();
}

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.method !== "post" && !("instant" in form.dataset)) return;
  event.preventDefault();
  if (form.method === "post") send(form, event.submitter);
  else filter(form, false);
});

document.addEventListener("change", ({ target }) => {
  if (target.form && "instant" in target.form.dataset) filter(target.form, target.type === "search");
});

let typing = 0;
document.addEventListener("input", ({ target }) => {
  if (target.type !== "search") return;
  clearTimeout(typing);
  typing = setTimeout(filter, 150, target.form, true);
});

document.addEventListener("click", (event) => {
  const target = event.target.closest("a[href], [data-opens], [data-closes], #refusal, .skip");
  if (!target || event.metaKey || event.ctrlKey || event.shiftKey || event.altKey) return;
  if (target.id === "refusal") return say(target, "");
  if (target.matches(".skip")) return byId("main").focus();
  if (target.dataset.opens) return byId(target.dataset.opens).showModal();
  if ("closes" in target.dataset) return target.closest("dialog").close();
  const address = new URL(target.getAttribute("href"), document.baseURI);
  if (address.pathname !== location.pathname) return;
  event.preventDefault();
  go(address.href).then(() => {
    if (address.searchParams.has("node")) document.querySelector(".panel")?.focus();
    else if (address.searchParams.has("page")) scrollTo(0, 0);
  });
});

document.addEventListener("keydown", (event) => {
  if (event.metaKey || event.ctrlKey || event.altKey || all("dialog[open]").length) return;
  if (event.target.matches("input:not([type=checkbox]), textarea, select")) {
    if (event.key === "Escape") event.target.blur();
    return;
  }
  if (event.key === "j" || event.key === "k") return step(event.key === "j" ? 1 : -1);
  const target = all("[data-key]").find((each) => each.dataset.key === event.key);
  if (!target) return;
  event.preventDefault();
  if (target.matches("input")) target.focus();
  else target.click();
});

// Unlike a cookie, this storage is closed to other ports.
function rememberSession(path, proof) {
  localStorage.home = path;
  localStorage[path] = proof;
}

function takeProof() {
  const proof = new URLSearchParams(location.hash.slice(1)).get("proof");
  if (!proof) return;
  rememberSession(home, proof);
  history.replaceState(null, "", location.pathname);
}

// So that a typed address, an old bookmark and a colleague's link lead to the page that they name.
function goToOwnSession() {
  if (!localStorage.home) return;
  const path = localStorage.home + location.pathname.replace(/^\/(~[^/]*\/?)?/, "");
  if (path !== location.pathname) location.replace(path + location.search);
}

document.addEventListener("toggle", loadFragments, true);
document.addEventListener("visibilitychange", listen);
addEventListener("popstate", () => go(location.href));
addEventListener("pageshow", listen);
addEventListener("pagehide", () => events?.close());
setInterval(tellTimes, 1000);
dress();
if (byId("sign-in")) goToOwnSession();
else takeProof();
