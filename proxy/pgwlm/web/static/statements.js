// Lock holders, running and waiting statements, and what the rules did.

import { html } from "./dom.js";
import {
  actionBadge, badge, brief, button, clock, counted, duration, empty, measurements, number,
  openStatement, priority, queueName, soft, table, under, userName,
} from "./format.js";

const MOST_TAGS = 4;

function heading(state, list, title) {
  const [from, total, size] = [state[`${list}_from`], state[`${list}_total`], state.page_size];
  if (total <= size) return html("h2", {}, title, html("small", {}, total));
  const page = (to, label) => button("page", { list, from: to }, label, { disabled: to < 0 || to >= total ? "" : null });
  return html(
    "h2",
    {},
    title,
    html("small", {}, `${number(from + 1)} to ${number(Math.min(total, from + size))} of ${number(total)}`),
    html("span", { class: "pager" }, page(from - size, "Previous"), page(from + size, "Next")),
  );
}

const sqlLine = (row) =>
  row.sql === undefined ? soft(row.kind ?? "") : html("code", { class: "sql" }, row.excerpt);

export function tags(row, most) {
  const all = Object.entries(row.tags ?? {});
  if (row.query_group && !row.tags.query_group) all.unshift(["query_group", row.query_group]);
  return all.slice(0, most).map(([name, value]) => badge([soft(name), " ", value], "tag"));
}

// A priority is worth a badge only where it is not the queue's own.
export function flags(row, queues) {
  const usual = queues.find(({ name }) => name === row.queue)?.priority_name;
  return [
    row.blocking > 0 && badge(`blocks ${row.blocking}`, "bad"),
    row.blocked_by.length > 0 && badge(`blocked by pid ${(row.lock_holders.length ? row.lock_holders : row.blocked_by).join(", ")}`, "bad"),
    row.statements > 1 && badge(counted(row.statements, "statement")),
    row.between_fetches && badge("between fetches"),
    row.would_wait && badge("would have waited", "observe"),
    row.stopping && badge("stopping", "warn"),
    row.moving_to !== null && badge(`moving to ${row.moving_to}`, "warn"),
    row.short_lane && badge("short lane", "ok"),
    row.served_by !== null && badge(`from ${row.served_by}`, "ok"),
    row.slot_count > 1 && badge(`${row.slot_count} slots`),
    row.priority_name !== usual && badge(`${priority(row.priority)} priority`),
  ];
}

function usage(row) {
  const { query_cpu_usage_percent, query_memory_mb, query_temp_blocks_to_disk, query_blocks_read } =
    row.measured;
  const found = [
    [query_cpu_usage_percent, "% CPU"],
    [query_temp_blocks_to_disk, " MB spilled"],
    [query_blocks_read, " MB read"],
    [query_memory_mb, " MB memory"],
    [row.rows, " rows"],
  ].filter(([value]) => value >= 1).map(([value, unit]) => brief(Math.round(value)) + unit);
  return [found[0], under(found.slice(1, 3).join(" · "))];
}

const statementRow = (row, queues, time, figures) => [
  row.id,
  [row.gone ? html("span", { class: "ended" }, "left this list") : time, under(`id ${row.id}`)],
  [userName(row.user), under(row.application_name ?? row.database, ` · pid ${row.pid}`)],
  [queueName(row.queue), under(row.reason)],
  [sqlLine(row), html("div", { class: "badges" }, flags(row, queues), tags(row, MOST_TAGS))],
  figures,
  openStatement(row.id),
];

const columns = (time, figures) =>
  ({ time, who: "User", where: "Queue, and why", what: "Statement", figures, open: "" });

export function running(state, narrowed) {
  const rows = state.running.map((row) => {
    const waited = row.queue_time > 0 && html("span", { class: "soft under" }, ` waited ${duration(row.queue_time)}`);
    return statementRow(row, state.queues, [duration(row.execution_time), waited], usage(row));
  });
  const none = narrowed ? "Nothing that is running matches." : "Nothing is running.";
  return [heading(state, "running", "Running"), rows.length ? table(columns("For", "Measured"), rows) : empty(none)];
}

export function waiting(state, narrowed) {
  const rows = state.waiting.map((row) =>
    statementRow(row, state.queues, duration(row.queue_time), soft(`number ${row.position} in line`)),
  );
  const otherwise = narrowed ? "Nothing that is waiting matches." : "Nothing is waiting.";
  const none = state.observe ? "Nothing waits in observe mode." : otherwise;
  return [heading(state, "waiting", "Waiting"), rows.length ? table(columns("For", "Place"), rows) : empty(none)];
}

export const blockers = (state) => [
  html("h2", {}, "Holding locks that others wait for"),
  table(
    { time: "Backend", who: "User", where: "Blocks", what: "Its latest statement" },
    state.blockers.map((row) => [
      row.pid,
      [`pid ${row.pid}`, under(row.direct && "connected directly")],
      [row.user !== null && userName(row.user), under(row.application_name), under(row.state)],
      [counted(row.blocking, "statement"), under(`in ${row.queues.join(", ")}`)],
      sqlLine(row),
    ]),
  ),
];

export const actionKey = (row) => JSON.stringify([row.id, row.queue, row.rule]);

export function ruleActions(state, narrowed) {
  const rows = state.rule_actions.map((row) => [
    actionKey(row),
    [clock(row.time), under(`id ${row.id}`)],
    userName(row.user),
    [queueName(row.queue), html("div", { class: "rule" }, row.rule)],
    [sqlLine(row), under(measurements(row.measured).join(", "))],
    [actionBadge(row), html("div", { class: "rule" }, row.note)],
    openStatement(row.id),
  ]);
  const headings = { time: "At", who: "User", where: "Queue and rule", what: "Statement", did: "Action", open: "" };
  const none = narrowed ? "No recent action matches." : "No rule has fired.";
  return [
    html("h2", {}, "Recent rule actions", html("small", {}, "the latest of each rule")),
    rows.length ? html("div", { class: "scrolls" }, table(headings, rows)) : empty(none),
  ];
}
