// Polls the proxy, keeps the page current, and carries out what the operator asks.

import * as api from "./api.js";
import { Chart } from "./chart.js";
import * as dialogs from "./dialogs.js";
import { $, html, show } from "./dom.js";
import { button, colour, moment, sentence } from "./format.js";
import * as overview from "./overview.js";
import * as past from "./past.js";
import * as statements from "./statements.js";
import { steadily, steadyRows } from "./steady.js";

const POLL_MS = 1000;
const SLOW_POLL_MS = 5000;
const OVERDUE_MS = 3000;
const TOAST_MS = 6000;

const view = {
  tab: "now",
  state: null,
  history: null,
  policy: null,
  slowPartsDue: 0,
  percentile: "p95",
  filter: {},
  pages: {},
  frozen: false,
  silence: "", // why the state is out of date, if it is
  round: 0,
};

const SOON = "A point is added every 10 seconds, once statements have ended.";
const lastMinute = (time) => view.state?.authorized && { since: time - 60, until: time };
const charts = {
  wait: new Chart($("#wait-chart"), () => (view.state?.observe ? "Nothing is held back in observe mode, so no wait is measured." : SOON), lastMinute),
  run: new Chart($("#run-chart"), () => SOON, lastMinute),
};

const PARTS = {
  "#findings": overview.findings,
  "#load": overview.load,
  "#queues": overview.queues,
  "#changes": overview.changes,
  "#server": overview.server,
  "#policy": () => overview.policy(view.policy),
  "#blockers": statements.blockers,
  "#running": statements.running,
  "#waiting": statements.waiting,
  "#rule-actions": statements.ruleActions,
};

async function refresh() {
  const round = ++view.round;
  const overdue = setTimeout(() => round === view.round && fallSilent("pgwlm does not answer."), OVERDUE_MS);
  try {
    const search = $("#search").value.trim();
    const fresh = { state: await api.get(`state?${new URLSearchParams({ ...view.filter, ...view.pages, search })}`) };
    if (Date.now() >= view.slowPartsDue || fresh.state.authorized !== view.state?.authorized) {
      fresh.history = await api.get("history");
      fresh.policy = fresh.state.authorized ? await api.get("policy") : null;
      fresh.slowPartsDue = Date.now() + SLOW_POLL_MS;
    }
    if (round !== view.round) return; // a later request has overtaken this one
    holdRows(fresh.state);
    Object.assign(view, fresh, { silence: "" });
  } catch (error) {
    if (round === view.round) await recover(error);
    return;
  } finally {
    clearTimeout(overdue);
  }
  steadily(draw);
  dialogs.followStatement(view.state);
}

function holdRows(state) {
  const hold = (list, selector, keyOf) =>
    (state[list] = steadyRows(selector, view.state?.[list] ?? [], state[list], keyOf));
  hold("running", "#running", (row) => row.id);
  hold("waiting", "#waiting", (row) => row.id);
  hold("rule_actions", "#rule-actions", statements.actionKey);
}

async function recover(error) {
  if (error.status === 401 && api.hasToken()) {
    forgetToken();
    dialogs.open("#token-dialog");
    $("#token-dialog .error").textContent = "That token is wrong, or pgwlm has made a new one.";
    await refresh();
    return;
  }
  if (error instanceof api.Refusal) view.state = null;
  fallSilent(error.message);
}

function fallSilent(why) {
  view.silence = why;
  draw();
}

// All that the token revealed goes at once, whether or not the proxy answers.
function forgetToken() {
  api.forgetToken();
  view.round++;
  view.state = view.policy = null;
  $("#search").value = "";
  dialogs.forget();
  past.forget();
  draw();
}

function draw() {
  const { state, silence, tab } = view;
  const since = state && ` What you see is from ${moment(state.time)}.`;
  const alarms = silence ? [silence + (since ?? "")] : (state?.alarms ?? []);
  $("#problem").hidden = alarms.length === 0;
  show($("#problem"), alarms.map((text) => html("p", {}, text)));
  show($("#vitals"), overview.vitals(state, silence !== ""));
  $("#unlock").hidden = api.hasToken();
  $("#lock").hidden = !api.hasToken();
  $("#observing").hidden = !state?.observe;
  for (const each of document.querySelectorAll("[data-tab]")) each.setAttribute("aria-pressed", each.dataset.tab === tab);
  $("#past").hidden = tab !== "past";
  $("#freeze").hidden = tab !== "now";
  $("#picture").hidden = tab !== "now" || state === null;
  $("#picture").classList.toggle("stale", silence !== "");

  state?.queues.forEach((queue) => colour(queue.name));
  const words = Object.entries(view.filter).map(([field, value]) => `${field} ${value}`);
  const narrowed = words.length > 0 || $("#search").value !== "";
  for (const [selector, part] of Object.entries(PARTS)) show($(selector), state && part(state, narrowed));
  if (state === null) return;
  for (const list of ["blockers", "changes"]) $(`#${list}`).hidden = state[list].length === 0;
  $("#filter").hidden = words.length === 0;
  show($("#filter"), `Showing only ${words.join(" in ")}.`, button("show-all", {}, "Show all"));
  drawCharts();
}

function drawCharts() {
  const { history, percentile, state } = view;
  const observed = state.queues.filter((queue) => queue.observe).map((queue) => queue.name);
  const enforced = history.queues.filter(({ name }) => !observed.includes(name));
  charts.wait.plot({ ...history, queues: enforced }, `wait_${percentile}`);
  charts.run.plot(history, `run_${percentile}`);
  const choice = (value) => button("percentile", { value }, value, { "aria-pressed": `${percentile === value}` });
  for (const element of document.querySelectorAll(".statistic")) {
    show(element, "by the minute; pick a point to look into it", html("span", { class: "switch" }, choice("p50"), choice("p95")));
  }
}

let toastTimer;
function toast(text) {
  $("#toast").textContent = sentence(text);
  $("#toast").hidden = false;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => ($("#toast").hidden = true), TOAST_MS);
}

function lookBack(changes) {
  view.tab = "past";
  draw();
  scrollTo(0, 0);
  return past.load(changes);
}

function narrow(filter) {
  Object.assign(view, { filter, pages: {} });
  return refresh();
}

const clicks = {
  tab({ dataset: { tab } }) {
    view.tab = tab;
    if (tab === "past") lookBack();
    else draw();
  },
  freeze(element) {
    view.frozen = !view.frozen;
    element.setAttribute("aria-pressed", view.frozen);
    element.textContent = view.frozen ? "Frozen: go live" : "Freeze view";
  },
  close: (element) => element.closest("dialog").close(),
  "ask-token": () => dialogs.open("#token-dialog"),
  "forget-token"() {
    forgetToken();
    refresh();
  },
  async filter({ dataset: { user, queue } }) {
    const filter = user === undefined ? { queue } : { user };
    await (view.tab === "past" ? past.narrow(filter) : narrow(filter));
    $(view.tab === "past" ? "#past-filter" : "#finder").scrollIntoView({ behavior: "smooth" });
  },
  "show-all": () => (view.tab === "past" ? past.load({ filter: {} }) : narrow({})),
  page({ dataset: { list, from } }) {
    view.pages[`${list}_from`] = from;
    refresh();
  },
  percentile({ dataset }) {
    view.percentile = dataset.value;
    drawCharts();
  },
  async undo({ dataset: { path } }) {
    toast(await api.post(path, {}).then((answer) => answer.done, (error) => error.message));
    refresh();
  },
  range: ({ dataset }) => past.load({ period: { last: Number(dataset.last) } }),
  "look-at": ({ dataset: { since, until } }) => lookBack({ period: { since, until }, filter: {} }),
  simulate: past.simulate,
  "open-statement": ({ dataset }) => dialogs.openStatement(dataset.id, view.state),
  "open-queue": ({ dataset }) => dialogs.openQueue(view.state.queues.find(({ name }) => name === dataset.queue)),
  "open-fingerprint": ({ dataset }) => dialogs.openFingerprint(dataset.fingerprint, dataset.sql),
  "copy-selector"() {
    $("#selector").select();
    // The clipboard API needs TLS, which the console's own port lacks.
    if (document.execCommand("copy")) toast("copied the selector");
  },
  async "show-fingerprint"(element) {
    element.closest("dialog").close();
    await lookBack({ filter: { fingerprint: element.dataset.fingerprint } });
    $("#past-filter").scrollIntoView();
  },
};

const seconds = (text) => new Date(text) / 1000;
const submissions = {
  period: ({ since, until }) => past.load({ period: { since: seconds(since), until: seconds(until) } }),
  find: ({ id }) => dialogs.openStatement(id, view.state),
  async token({ token }, form) {
    api.keepToken(token);
    form.reset();
    form.closest("dialog").close();
    await refresh();
    if (view.tab === "past") past.load();
  },
};

async function act(fields, form) {
  const dialog = form.closest("dialog");
  try {
    toast((await api.post(`${dialog.dataset.subject}/${form.dataset.do}`, fields)).done);
    dialog.close();
  } catch (error) {
    $(".error", dialog).textContent = error.message;
  }
  await refresh();
}

document.addEventListener("click", (event) => {
  const element = event.target.closest("button[data-do]");
  if (element) clicks[element.dataset.do](element);
});
document.addEventListener("submit", (event) => {
  event.preventDefault();
  const form = event.target;
  const fields = Object.fromEntries([...new FormData(form)].filter(([, value]) => value !== ""));
  (submissions[form.dataset.do] ?? act)(fields, form);
});
$("#search").addEventListener("input", () => narrow(view.filter));
$("[name=queue]").addEventListener("change", dialogs.drawStatement);
window.addEventListener("hashchange", api.takeTokenFromLink);

async function poll() {
  try {
    const held = view.frozen && view.tab === "now";
    if (view.state === null || !(held || document.hidden)) await refresh();
    else if (held) await dialogs.followStatement(view.state);
  } finally {
    setTimeout(poll, POLL_MS);
  }
}

api.takeTokenFromLink();
poll();
