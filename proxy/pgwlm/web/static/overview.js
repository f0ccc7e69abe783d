// The top of the page: what is wrong, who is busy, and each queue. Also the policy.

import { html } from "./dom.js";
import {
  badge, brief, button, colour, counted, definitions, duration, empty, number, queueName, sentence, soft, userName,
} from "./format.js";

const MOST_SLOTS_DRAWN = 32;

export function vitals(state, stale) {
  if (stale || state === null) return stale && badge("no fresh data", "bad");
  const watched = state.queues.filter((queue) => queue.observe && !queue.builtin).length;
  return [
    state.observe ? badge("observing", "observe") : badge("enforcing", state.alarms.length ? "" : "ok"),
    !state.observe && watched > 0 && badge(`${counted(watched, "queue")} observed`, "observe"),
    soft(counted(state.connections, "connection")),
    !state.authorized && soft("SQL and actions need the token"),
  ];
}

export const findings = (state) =>
  state.findings.map(({ level, text }) => html("li", { class: level }, text));

export function load(state) {
  if (state.load.length === 0) return empty("Nobody has been seen running anything.");
  return state.load.map((row) =>
    html(
      "div",
      { class: `user ${colour(row.queue)}`, "data-key": JSON.stringify([row.user, row.end_user]) },
      html("span", {}, userName(row.user), row.end_user && soft(` user ${row.end_user}`)),
      html("span", { title: row.queues.join(", ") }, queueName(row.queue), row.queues.length > 1 && soft(` +${row.queues.length - 1}`)),
      html("span", { class: "bar" }, html("i", { style: `width: ${100 * row.share}%` })),
      html("b", {}, `${Math.round(100 * row.share)}%`),
      soft(`${row.running} running`, row.cpu_percent !== null && ` · ${row.cpu_percent}% CPU`),
    ),
  );
}

export const queues = (state) =>
  state.queues
    .filter((queue) => !queue.builtin || queue.running || queue.waiting || queue.paused)
    .map((queue) => queueCard(queue, state.authorized));

function queueCard(queue, authorized) {
  const recent = queue.last_minute;
  const waiting = queue.observe ? queue.would_wait : queue.waiting;
  const figure = (value, label, kind) =>
    html("div", { class: kind }, html("b", {}, value), soft(label));
  const limit = queue.slots === null ? "running, no limit" : `of ${counted(queue.slots, "slot")}`;
  return html(
    "article",
    { class: `card queue ${colour(queue.name)}`, "data-key": queue.name },
    html(
      "h2",
      {},
      queueName(queue.name),
      queue.auto && badge("automatic"),
      queue.priority_name !== "normal" && badge(`${queue.priority_name} priority`),
      queue.observe && badge("observed", "observe"),
      !queue.observe && queue.observed_rules.length > 0 &&
        badge(`${counted(queue.observed_rules.length, "rule")} observed`, "observe"),
      queue.paused && badge("paused", "bad"),
      queue.resized && badge("resized", "warn"),
      authorized && queue.adjustable &&
        button("open-queue", { queue: queue.name }, "Adjust"),
    ),
    html(
      "div",
      { class: "figures" },
      figure(number(queue.running), limit),
      figure(number(waiting), queue.observe ? "would wait" : "waiting", waiting > 0 && "warn"),
      queue.oldest_wait > 0 && figure(duration(queue.oldest_wait), "longest"),
    ),
    slots(queue),
    html(
      "p",
      { class: "soft" },
      recent.ended === 0
        ? "None ended in the last minute"
        : `Last minute: ${brief(recent.ended)} ended · ` +
          (queue.observe ? "none held back · p95 " : `p95 wait ${duration(recent.wait_p95)}, `) +
          `run ${duration(recent.run_p95)}`,
    ),
    Object.entries(queue.origins ?? {}).map(([setting, origin]) =>
      html("p", { class: "soft origin" }, `${setting === "query_concurrency" ? "slots" : setting}: set by ${origin}`),
    ),
  );
}

function slots({ running, slots: limit }) {
  const size = Math.max(running, limit ?? 1);
  if (limit === null || size > MOST_SLOTS_DRAWN) {
    return html("div", { class: "bar" }, html("i", { style: `width: ${(100 * running) / size}%` }));
  }
  const kind = (index) => (index >= limit ? "over" : index < running && "used");
  const cells = Array.from({ length: size }, (_, index) => html("i", { class: kind(index) }));
  return html("div", { class: "slots" }, cells);
}

export function server({ server, pool }) {
  const pins = Object.entries(pool.pinned_by).map(([reason, count]) => `${reason} (${count})`);
  const size = pool.size === null ? "" : `, of at most ${pool.size}`;
  return [
    html("h2", {}, "The server"),
    definitions({
      Cores: `${server.cores}: ${server.cores_source}`,
      "CPU priority": server.cpu_priority,
      "Holding back": server.throttles.join(" "),
      Backends: `${pool.in_use} in use, ${pool.free} free and ${pool.pinned} pinned${size}`,
      "Pinned by": pins.join(", "),
      Pooling: `${pool.mode} mode: ${counted(pool.handovers, "handover")}, ${duration(pool.wait_seconds)} of waiting for a backend`,
    }),
  ];
}

const UNDO = {
  block: (target) => [`blocks/${target}/unblock`, "Unblock"],
  pause: (target) => [`queues/${encodeURIComponent(target)}/resume`, "Resume"],
  slots: (target) => [`queues/${encodeURIComponent(target)}/restore`, "Restore"],
};

export const changes = (state) => [
  html("h2", {}, "Changed by an operator"),
  state.changes.map(({ kind, target, text, stored }) => {
    const [path, label] = UNDO[kind]?.(target) ?? [];
    return html(
      "div",
      { class: "item", "data-key": `${kind} ${target}` },
      html("p", {}, sentence(text), " ", stored === false && badge("ends with this process", "warn")),
      state.authorized && path && button("undo", { path }, label),
    );
  }),
];

export function policy(answer) {
  if (answer === null) return empty("The policy needs the token.");
  const paragraphs = answer.summary.join("\n").split("\n\n").map((text) => text.split("\n"));
  const general = paragraphs.pop();
  return [
    paragraphs.map(([title, ...lines], index) =>
      html(
        "div",
        {},
        html("h3", { class: `dot ${colour(answer.queues[index]?.name)}` }, title),
        html("dl", {}, lines.map(definition)),
      ),
    ),
    html("p", { class: "soft" }, general.join(". ")),
    answer.warnings.map((warning) => html("p", {}, badge("warning", "warn"), " ", warning)),
  ];
}

function definition(line) {
  const [label, ...words] = line.trim().split(" ");
  return [html("dt", {}, label), html("dd", {}, words.join(" ").trim())];
}
