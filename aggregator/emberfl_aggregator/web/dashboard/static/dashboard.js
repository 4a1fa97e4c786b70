// Keeps a page current by fetching it again and changing only what differs, and sends its forms.

const POLL_MS = 1500;
const REST_FACTOR = 10; // A slow aggregator is asked less often.
const SLOWEST_MS = 15_000;
const PATIENCE_MS = 10_000;
const DOUBLE_CLICK_MS = 700;

const byId = (id) => document.getElementById(id);
const parse = (html) => new DOMParser().parseFromString(html, "text/html");
const viewerOf = (page) => page.querySelector(".account summary")?.textContent;

// Patching. Nodes stay in place, so focus, scroll, selection and typed text do too.

// What a dialog asks must not change, nor a button that was just pressed.
const isHeld = (node) => node.matches?.("dialog[open], form[aria-busy]");
const isUsers = (node, attribute) => node.nodeName === "DETAILS" && attribute === "open";

function patch(old, fresh) {
  if (isHeld(old) || old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (isUsers(old, name) || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  patchChildren(old, fresh);
}

function patchChildren(parent, fresh) {
  // A node's counterpart has its id, or else is the next one of its kind that has none.
  const kindOf = (node) => `${node.nodeName}#${node.getAttribute?.("id") ?? ""}`;
  const spare = new Map();
  for (const node of parent.childNodes) {
    if (!spare.has(kindOf(node))) spare.set(kindOf(node), []);
    spare.get(kindOf(node)).push(node);
  }
  const wanted = [...fresh.childNodes].map((node) => {
    const old = spare.get(kindOf(node))?.shift();
    if (old) patch(old, node);
    return old ?? node;
  });
  for (const node of [...spare.values()].flat()) if (!isHeld(node)) node.remove();

  // Moving a node would blur it or close its dialog, so the others move around that one.
  const anchored = (node) => isHeld(node) || node.contains(document.activeElement);
  let previous = null;
  for (const node of wanted) {
    const place = previous ? previous.nextSibling : parent.firstChild;
    if (node !== place && !anchored(node)) parent.insertBefore(node, place);
    previous = node;
  }
}

function showLocalTimes(page) {
  const style = { dateStyle: "medium", timeStyle: "medium" };
  for (const time of page.querySelectorAll("time")) {
    time.title = new Date(time.dateTime).toLocaleString([], style);
    if (time.matches(".clock")) time.textContent = time.title;
  }
  return page;
}

// Live updates.

let timer, latestRequest, heardAt = new Date();

/** `release` runs just before the page changes, so that nobody acts on the old one meanwhile. */
async function refresh(release) {
  clearTimeout(timer);
  if (document.hidden || !document.body.matches(".live")) return release?.();
  const request = (latestRequest = Symbol());
  const began = performance.now();
  let page = null;
  try {
    const reply = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MS) });
    if (reply.redirected) return location.reload(); // The session is over.
    if (reply.ok) page = parse(await reply.text());
  } catch {
    // The banner says so, and the next try follows.
  }
  release?.();
  if (request !== latestRequest) return;
  const main = page?.getElementById("main");
  if (main) {
    // Another tab has logged in under another name.
    if (viewerOf(page) !== viewerOf(document)) return location.reload();
    patch(byId("main"), showLocalTimes(main));
    heardAt = new Date();
  }
  byId("heard-at").textContent = heardAt.toLocaleTimeString();
  byId("unreachable").hidden = Boolean(main);
  const rest = Math.max(POLL_MS, REST_FACTOR * (performance.now() - began));
  timer = setTimeout(refresh, Math.min(rest, SLOWEST_MS));
}

function filter(form) {
  if (!form.reportValidity()) return;
  const given = [...new FormData(form)].filter(([, value]) => value);
  history.replaceState(null, "", `?${new URLSearchParams(given)}`);
  refresh();
}

// Controls.

let toastTimer;

function toast(words, { failed = false } = {}) {
  byId("toast").textContent = words;
  byId("toast").classList.toggle("failed", failed);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => byId("toast").replaceChildren(), failed ? 10_000 : 4000);
}

async function send(form) {
  const unsure = "The aggregator did not answer, so this may or may not have been done.";
  try {
    const body = new URLSearchParams(new FormData(form));
    const reply = await fetch(form.getAttribute("action"), { method: "POST", body });
    const { status } = reply;
    const page = parse(await reply.text());
    const done = [201, 204].includes(status) ? form.dataset.done : null;
    const words = done ?? page.getElementById("problem")?.textContent;
    if (words) return { status, page, words };
  } catch {
    // As for a proxy's own answer.
  }
  return { words: form.closest("dialog") ? `${unsure} It is safe to confirm again.` : unsure };
}

/** A new token is shown once. Its address is that of the list, so a reload makes no other. */
function showToken(page) {
  clearTimeout(timer);
  latestRequest = null;
  history.replaceState(null, "", "tokens");
  document.body.classList.remove("live");
  document.title = page.title;
  byId("main").replaceWith(showLocalTimes(page).getElementById("main"));
}

async function steer(form) {
  if (form.ariaBusy) return;
  form.ariaBusy = "true";
  // The form stays as it is for long enough to catch the second half of a double click.
  const caught = new Promise((resolve) => setTimeout(resolve, DOUBLE_CLICK_MS));
  const [{ status, page, words }] = await Promise.all([send(form), caught]);
  const dialog = form.closest("dialog[open]");
  const failed = !(status < 300);
  if (status === 201) {
    showToken(page);
  } else if (!failed && form.dataset.then) {
    location.replace(form.dataset.then);
  } else if (failed && dialog && status !== 412) {
    dialog.querySelector(".refusal").textContent = words;
    form.ariaBusy = null;
  } else {
    await refresh(() => {
      form.ariaBusy = null;
      dialog?.close();
    });
    toast(words, { failed });
  }
}

function closeMenus(except) {
  for (const menu of document.querySelectorAll("details.menu[open]")) menu.open = menu === except;
}

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (!form.matches("[data-done], .filters")) return;
  event.preventDefault();
  (form.matches(".filters") ? filter : steer)(form);
});

let typingTimer;

document.addEventListener("input", ({ target: { form } }) => {
  if (!form?.matches(".filters")) return;
  clearTimeout(typingTimer);
  typingTimer = setTimeout(filter, 200, form);
});

document.addEventListener("click", async (event) => {
  const { target } = event;
  // The first half of a double click may have put another button under the pointer.
  if (event.detail > 1 && target.closest("button")) return event.preventDefault();
  const { opens, closes, copies } = target.closest("button")?.dataset ?? {};
  const menu = target.closest("details.menu");
  if (menu && opens) menu.querySelector("summary").focus(); // where the dialog will hand it back
  closeMenus(target.closest("summary") && menu);
  if (opens) {
    byId(opens).querySelector("form").reset();
    byId(opens).querySelector(".refusal").replaceChildren();
    byId(opens).showModal();
  }
  if (closes) {
    byId(closes).close();
    refresh(); // It was held as it was.
  }
  if (copies) {
    await navigator.clipboard.writeText(byId(copies).textContent);
    toast("Copied");
  }
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && event.repeat) {
    event.preventDefault(); // A key that is held down would press each button that appears.
  } else if (event.key === "Escape") {
    event.target.closest("details.menu")?.querySelector("summary").focus();
    closeMenus();
  } else if (event.key === "/" && byId("search") && !event.target.matches("input, select")) {
    event.preventDefault();
    byId("search").focus();
  }
});

function followLoginLink() {
  const field = byId("secret");
  if (!field || !location.hash.startsWith("#link.")) return;
  field.value = location.hash.slice(1);
  history.replaceState(null, "", location.pathname);
  field.form.submit();
}

window.addEventListener("hashchange", followLoginLink);
document.addEventListener("visibilitychange", () => refresh());
followLoginLink();
showLocalTimes(document);
timer = setTimeout(refresh, POLL_MS);
