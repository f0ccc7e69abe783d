// The history view: what `pgwlm report` says of a period, down to one statement.

import * as api from "./api.js";
import { Chart } from "./chart.js";
import { $, html, show } from "./dom.js";
import {
  actionBadge, badge, button, colour, counted, duration, empty, grid, moment, number, openStatement,
  queueName, sentence, soft, userName,
} from "./format.js";

const RANGES = { "15 min": 900, "1 h": 3600, "6 h": 21_600, "24 h": 86_400, "7 days": 604_800 };
const view = { period: { last: 3600 }, filter: {}, report: null, savings: null, round: 0 };

const around = (time) => ({ since: time, until: time + view.report.step });
const CHARTS = { held_up_time: "#lost-chart", wait_p95: "#past-wait-chart", run_p95: "#past-run-chart" };
const charts = Object.entries(CHARTS).map(
  ([column, selector]) => [column, new Chart($(selector), () => "No statement ended.", around)],
);

export function forget() {
  view.round++;
  view.report = view.savings = null;
  draw("Looking back needs the token.");
}

export async function load(changes = {}) {
  Object.assign(view, changes);
  if (!api.hasToken()) return forget();
  const round = ++view.round;
  $("#report").classList.add("stale");
  if (view.report === null) draw("Reading the history…");
  let [report, problem] = [null, ""];
  try {
    report = await api.lookBack(`report?${new URLSearchParams({ ...view.period, ...view.filter })}`);
  } catch (error) {
    problem = sentence(error.message);
  }
  if (round !== view.round) return;
  Object.assign(view, { report, savings: null });
  draw(problem);
}

export const narrow = (filter) => load({ filter: { ...view.filter, ...filter } });

export async function simulate() {
  const { round, report } = view;
  show($("#savings"), savings("Simulating…"));
  const answer = await api.lookBack(`savings?since=${report.since}&until=${report.until}`).then(
    (found) => found.savings ?? "There is nothing in this period to replay.",
    (error) => sentence(error.message),
  );
  if (round === view.round) show($("#savings"), savings((view.savings = answer)));
}

function draw(message) {
  const { report, period, filter } = view;
  const range = ([label, last]) => button("range", { last }, label, { "aria-pressed": `${period.last === last}` });
  show($("#ranges"), Object.entries(RANGES).map(range));
  const notes = [message, ...(report?.notes ?? [])].filter(Boolean);
  show($("#past-notes"), notes.map((text) => html("p", { class: "banner" }, text)));
  $("#report").hidden = report === null;
  $("#report").classList.remove("stale");
  for (const [selector, part] of Object.entries(PARTS)) show($(selector), report && part(report));
  if (report === null) return;
  for (const name of ["since", "until"]) $(`[name=${name}]`).value = localTime(report[name]);
  const words = Object.entries(filter).map(([field, value]) => `${field} ${value}`);
  $("#past-filter").hidden = words.length === 0;
  show($("#past-filter"), `Costs and statements are only those of ${words.join(", ")}.`, button("show-all", {}, "Show all"));
  const queues = report.queues.map((queue) => ({ name: queue.name, points: everyStep(report, queue.points) }));
  for (const [column, chart] of charts) chart.plot({ columns: report.columns, queues }, column);
}

function everyStep({ since, until, step }, points) {
  const known = new Map(points.map((point) => [point[0], point]));
  const at = (_, index) => known.get(since + index * step) ?? [since + index * step];
  return Array.from({ length: Math.ceil((until - since) / step) }, at);
}

function localTime(time) {
  const date = new Date(time * 1000);
  return new Date(date - date.getTimezoneOffset() * 60_000).toISOString().slice(0, 16);
}

const section = (title, about, none, headings, rows) => [
  html("h2", {}, title, html("small", {}, about)),
  rows.length ? grid(headings, rows) : empty(none),
];
const NOTHING = "No statement ended in this period.";
const sql = (row) => html("code", { class: "sql", title: row.sql }, row.sql);
const COSTS = [">Ran", ">Waited", ">Blocked", ">Statements"];
const costs = (row) => [...[row.run_time, row.queue_time, row.blocked_time].map(duration), number(row.statements)];

const spell = (row) =>
  html(
    "div",
    { class: "item" },
    html(
      "div",
      {},
      html(
        "p",
        {},
        button("look-at", { since: row.since, until: row.until }, moment(row.since), { class: "name", title: "Look into this spell" }),
        `, for ${duration(row.until - row.since)}, in `,
        html("b", { class: `dot ${colour(row.queue)}` }, row.queue),
        soft(` ${row.effect}`),
      ),
      html("p", {}, row.cause),
    ),
    row.example !== null && openStatement(row.example, "Open one"),
  );

function savings(found) {
  const title = html("h2", {}, "What the policy saved", html("small", {}, "response times, against a simulation with no proxy"));
  if (view.report.source !== "tables") return [title, empty("The simulation needs the stored history.")];
  if (found === null) return [title, button("simulate", {}, "Simulate")];
  if (typeof found === "string") return [title, empty(found)];
  const line = ({ name, statements, recorded, no_proxy: without }) =>
    [queueName(name), ...[recorded.mean, without.mean, recorded.p95, without.p95].map(duration), number(statements)];
  return [
    title,
    grid(["Queue", ">Mean", ">With no proxy", ">p95", ">With no proxy", ">Statements"], found.queues.map(line)),
    empty(`From ${counted(found.statements, "statement")} in the ${duration(found.until - found.since)} from ${moment(found.since)}, on ${counted(found.cores, "core")}.`),
  ];
}

const PARTS = {
  "#spells": (report) => [
    html("h2", {}, "Slow spells", html("small", {}, `${moment(report.since, false)} to ${moment(report.until, false)}`)),
    report.spells.length ? report.spells.map(spell) : empty("No queue had a slow spell."),
  ],
  "#past-queues": (report) =>
    section(
      "Queues", "", NOTHING,
      ["Queue", ">Statements", ">Wait p95", ">Run p95", ">Wait p50", ">Run p50", ">Longest wait", ">Longest run", ">Failed"],
      report.queues.map(({ name, statements, failed, wait, run }) => [
        queueName(name),
        number(statements),
        ...[wait.p95, run.p95, wait.p50, run.p50, wait.longest, run.longest].map(duration),
        number(failed),
      ]),
    ),
  "#fingerprints": (report) =>
    section(
      "Costliest fingerprints", "by run time, less the time blocked", NOTHING,
      ["", "Statement", ...COSTS, "Mostly by"],
      report.fingerprints.map((row) => [
        row.fingerprint !== null && button("open-fingerprint", { fingerprint: row.fingerprint, sql: row.sql }, "Open"),
        row.sql ? sql(row) : row.fingerprint,
        ...costs(row),
        userName(row.user),
      ]),
    ),
  "#slowest": (report) =>
    section(
      "Slowest statements", "at most one a minute of each fingerprint and user", NOTHING,
      ["", "Statement", ">Ran", ">Waited", "Sent", "User", "Queue", ">Id"],
      report.statements.map((row) => [
        openStatement(row.id),
        [sql(row), row.outcome !== "completed" && badge(row.outcome, "bad")],
        duration(row.execution_time),
        duration(row.queue_time),
        moment(row.time),
        userName(row.user),
        queueName(row.queue),
        row.id,
      ]),
    ),
  "#users": (report) =>
    section("Costliest users", "", NOTHING, ["User", ...COSTS], report.users.map((row) => [userName(row.user), ...costs(row)])),
  "#past-rules": (report) =>
    section(
      "Rule actions", "", "No rule fired.",
      ["Rule", "Action", ">Times", ">"],
      report.rule_actions.map((row) => [
        html("div", { class: "rule" }, row.rule, soft(` in ${row.queue}`)),
        actionBadge(row),
        number(row.count),
        openStatement(row.last_id, "Last"),
      ]),
    ),
  "#savings": () => savings(view.savings),
};
