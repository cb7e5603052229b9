// Keeps the page fresh by fetching it again and changing only what differs, so that scroll, focus
// and ticks stay. Every page also works without this script.

const one = (selector, root = document) => root.querySelector(selector);
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const main = one("main");
const ticks = () => all("input[form=ticked]");
const FETCH_TIMEOUT_MS = 10000;

function showLocalTimes(root) {
  const inFull = new Intl.DateTimeFormat([], { dateStyle: "medium", timeStyle: "medium" });
  const brief = new Intl.DateTimeFormat([], { weekday: "short", hour: "numeric", minute: "2-digit" });
  for (const time of all("time", root)) {
    time[time.title ? "title" : "textContent"] = inFull.format(new Date(time.dateTime));
  }
  for (const tip of all("title[data-at]", root)) {
    tip.textContent = `${brief.format(new Date(tip.dataset.at))}: ${tip.textContent}`;
  }
}

// A form's own `id` and `attributes` are hidden by any field of the same name.
const keyOf = (node) => `${node.nodeName} ${node.getAttribute?.("id") ?? ""}`;

function morph(shown, fresh) {
  if (shown.nodeType !== Node.ELEMENT_NODE) {
    if (fresh.data.startsWith(shown.data)) shown.appendData(fresh.data.slice(shown.length));
    else shown.data = fresh.data;
    return;
  }
  if (shown.hasAttribute("data-still")) return;
  for (const name of shown.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) shown.removeAttribute(name);
  }
  for (const name of fresh.getAttributeNames()) {
    const value = fresh.getAttribute(name);
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
  morphChildren(shown, fresh);
}

const isBlank = (node) => node.nodeType === Node.TEXT_NODE && !node.data.trim();

// Elements that stay are never moved, since moving one takes its focus away.
function morphChildren(shown, fresh) {
  const spare = Map.groupBy([...shown.childNodes].filter((node) => !isBlank(node)), keyOf);
  const pairs = [...fresh.childNodes].map((node) => [
    node,
    isBlank(node) ? undefined : spare.get(keyOf(node))?.shift(),
  ]);
  const kept = new Set(pairs.map(([, old]) => old));
  for (const node of [...shown.childNodes]) if (!kept.has(node)) node.remove();
  let next = shown.firstChild;
  for (const [node, old] of pairs) {
    if (old) morph(old, node);
    if (old && old === next) next = next.nextSibling;
    else shown.insertBefore(old ?? node, next);
  }
}

const isAtEnd = (box) => box.scrollHeight - box.scrollTop - box.clientHeight < 8;

function followOutput(except = []) {
  for (const box of all("[data-follow]")) if (!except.includes(box)) box.scrollTop = box.scrollHeight;
}

// While someone is at work on the list, its rows stay, and new ones wait behind a link.
function addressToFetch() {
  const address = new URL(location);
  const list = one("#list");
  const inUse = scrollY > 0 || one("#list:hover, #list:focus-within, #actions:hover, #list :checked");
  if (list && inUse) address.searchParams.set("shown", all("td.id a", list).map((a) => a.text));
  return address;
}

let timer;
let paused = sessionStorage.getItem("paused") === "true";
let freshAt = new Date();
let turn = 0;

function showState(trouble = "") {
  const button = one("#live");
  button.textContent = paused ? "Paused" : trouble ? "Offline" : "Live";
  button.dataset.state = button.textContent.toLowerCase();
  const text = trouble && `${trouble} This page is from ${freshAt.toLocaleTimeString()}.`;
  if (one("#trouble").textContent !== text) one("#trouble").textContent = text;
  one("#trouble").hidden = !trouble;
}

async function refresh() {
  const mine = ++turn;
  const address = addressToFetch();
  let page, trouble;
  try {
    const response = await fetch(address, {
      headers: { "Towline-Refresh": "1" },
      signal: AbortSignal.timeout(FETCH_TIMEOUT_MS),
    });
    page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (response.redirected) trouble = "You are signed out. Reload to sign in.";
    else if (!response.ok || !one("main[data-refresh]", page)) {
      trouble = one("#problem", page)?.textContent ?? `The web answers ${response.status}.`;
    }
  } catch {
    trouble = "The connection is lost; trying again.";
  }
  if (mine !== turn || paused) return;
  // Work on the list may have begun meanwhile.
  if (!trouble && address.href === addressToFetch().href) {
    showLocalTimes(page);
    const scrolledBack = all("[data-follow]").filter((box) => !isAtEnd(box));
    morph(main, one("main", page));
    followOutput(scrolledBack);
    document.title = page.title;
    freshAt = new Date();
    countTicks();
  }
  showState(trouble);
  schedule();
}

function schedule(seconds = main.dataset.refresh) {
  clearTimeout(timer);
  if (!paused && !document.hidden) timer = setTimeout(refresh, seconds * 1000);
}

function countTicks() {
  if (!one("#ticked")) return;
  const count = ticks().filter((tick) => tick.checked).length;
  for (const button of all("#ticked button")) button.disabled = !count;
  one("#tick-count").textContent = count ? `${count} ticked` : "";
  one("#tick-all").checked = count === ticks().length;
  one("#tick-all").indeterminate = count > 0 && count < ticks().length;
}

document.addEventListener("change", ({ target }) => {
  if (target.id === "tick-all") for (const tick of ticks()) tick.checked = target.checked;
  countTicks();
});

document.addEventListener("submit", (event) => {
  const question = event.submitter?.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
});

document.addEventListener("formdata", ({ formData }) => {
  for (const [name, value] of [...formData]) if (!value) formData.delete(name);
});

document.addEventListener("keydown", (event) => {
  const typing = event.target.matches("input:not([type=checkbox])");
  if (typing || event.ctrlKey || event.metaKey || event.altKey) return;
  const rows = all(".jobs tbody tr");
  const row = event.target.closest(".jobs tbody tr");
  const step = { j: 1, k: -1 }[event.key];
  if (step) rows[rows.indexOf(row) + step]?.querySelector(".id a").focus();
  else if (event.key === "x") row?.querySelector("input")?.click();
  else if (event.key === "/" && one("#find")) {
    event.preventDefault();
    one("#find").focus();
  }
});

function signInByLink() {
  const form = one("#sign-in");
  if (!form || !/^#\d+\.\w+\.\w+$/.test(location.hash)) return;
  form.elements.link.value = location.hash.slice(1);
  history.replaceState(null, "", location.pathname);
  form.submit();
}

signInByLink();
addEventListener("hashchange", signInByLink);
if (/^#\d+\./.test(location.hash)) history.replaceState(null, "", location.pathname);
showLocalTimes(document);
countTicks();
followOutput();

if (main.dataset.refresh) {
  one("#live").hidden = false;
  one("#live").addEventListener("click", () => {
    sessionStorage.setItem("paused", (paused = !paused));
    showState();
    schedule(0);
  });
  document.addEventListener("visibilitychange", () => schedule(0));
  showState();
  schedule();
}
