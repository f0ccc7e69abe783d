// The dialogs: one statement, live or ended; a queue; a fingerprint; the token.

import * as api from "./api.js";
import { $, html, show } from "./dom.js";
import { badge, button, counted, definitions, duration, empty, measurements, moment, priority } from "./format.js";
import { flags, tags } from "./statements.js";

const SECOND_TAP_MS = 600;

// `subject` is the path in the API that the dialog's forms act on.
export function open(selector, subject = "") {
  const dialog = $(selector);
  for (const other of document.querySelectorAll("dialog[open]")) if (other !== dialog) other.close();
  dialog.dataset.subject = subject;
  $(".error", dialog).textContent = "";
  if (!dialog.open) dialog.showModal();
  // A double tap's second half would land on whatever has just appeared under the finger.
  const controls = $("fieldset", dialog);
  if (controls) {
    controls.disabled = true;
    clearTimeout(controls.timer);
    controls.timer = setTimeout(() => (controls.disabled = false), SECOND_TAP_MS);
  }
}

export function forget() {
  shown = null;
  for (const dialog of document.querySelectorAll("dialog[open]")) dialog.close();
  show($("#statement"));
  $("#fingerprint-dialog pre").textContent = "";
}

export function openQueue(queue) {
  $("#queue-title").textContent = `Queue ${queue.name}`;
  $("[name=slots]").value = queue.slots ?? "";
  $("#queue-observed").hidden = !queue.observe;
  $("[data-do=pause]").hidden = queue.paused || queue.observe;
  $("[data-do=resume]").hidden = !queue.paused;
  open("#queue-dialog", `queues/${encodeURIComponent(queue.name)}`);
}

export function openFingerprint(fingerprint, sql = (shown?.story ?? shown?.row)?.sql) {
  $("#fingerprint-title").textContent = `Fingerprint ${fingerprint}`;
  $("#fingerprint-dialog pre").textContent = sql;
  $("#fingerprint-dialog pre").hidden = !sql;
  $("#selector").value = `fingerprint = ["${fingerprint}"]`;
  $("[data-do=show-fingerprint]").dataset.fingerprint = fingerprint;
  $("[data-do=block]").reset();
  open("#fingerprint-dialog", `blocks/${fingerprint}`);
}

let shown = null; // the statement in its dialog: `row` while it is live, and then `story`

export async function openStatement(id, state) {
  shown = { id, state, row: null, story: null, ended: false, missing: "" };
  show($("[name=queue]"));
  drawStatement();
  open("#statement-dialog", `queries/${id}`);
  await followStatement(state);
}

export async function followStatement(state) {
  const mine = shown;
  if (!$("#statement-dialog").open || mine === null || mine.ended) return;
  mine.state = state;
  try {
    const row = await api.get(`queries/${mine.id}`);
    if (mine.row === null) $("[name=priority]").value = row.priority_name;
    mine.row = row;
  } catch (error) {
    mine.ended = error.status === 404;
    if (!mine.ended && mine.row === null) mine.missing = error.message;
    if (mine.ended && mine === shown) {
      drawStatement();
      await api.lookBack(`queries/${mine.id}/story`).then(
        (story) => (mine.story = story),
        (failure) => (mine.missing = failure.message),
      );
    }
  }
  if (mine === shown) drawStatement();
}

export function drawStatement() {
  const { id, state, row, story, ended, missing } = shown;
  const live = row !== null && !ended;
  const marks = live ? flags(row, state.queues) : ended && (story || row) && badge(story?.outcome ?? "ended", story?.outcome === "completed" ? "ok" : "warn");
  const body = story ? told(story) : row ? details(row) : empty(missing || "Looking…");
  show($("#statement"), html("h2", {}, `Query ${id}`, marks), body);
  $("#statement-actions").hidden = !(live && state.authorized);
  if (!live) return;
  const choice = $("[name=queue]");
  const chosen = choice.value;
  show(choice, row.moves.map(({ queue }) => html("option", { value: queue, "data-key": queue }, queue)));
  if (row.moves.some(({ queue }) => queue === chosen)) choice.value = chosen;
  $("[data-do=hop]").hidden = row.moves.length === 0;
  const warning = row.moves.find(({ queue }) => queue === choice.value)?.warning;
  const observed = state.queues.find(({ name }) => name === row.queue)?.observe;
  show(
    $("#cautions"),
    warning && html("p", { class: "caution" }, warning),
    observed && html("p", { class: "caution observe" }, "Its queue is only observed, but these buttons act: Cancel really cancels it."),
  );
}

const fingerprint = (value) => [value, " ", button("open-fingerprint", { fingerprint: value }, "Block or route")];

function details(row) {
  const lines = (values) => measurements(values).map((text) => html("div", {}, text));
  const text = () => [
    html("pre", {}, [row.sql, ...row.later_sql].join(";\n\n")),
    row.sql_cut && html("p", { class: "caution" }, "The text is longer, and is cut off here."),
  ];
  return [
    row.sql === undefined ? empty("SQL and actions need the token.") : text(),
    definitions({
      User: `${row.user}, in database ${row.database}`,
      Client: [`pid ${row.pid}`, row.application_name, row.address].filter(Boolean).join(" · "),
      Queue: row.reason ? `${row.queue}: ${row.reason}` : row.queue,
      Priority: priority(row.priority),
      Time: `waited ${duration(row.queue_time)}, ran ${duration(row.execution_time)}`,
      Returned: `${counted(row.rows, "row")}, ${counted(row.bytes, "byte")}`,
      Fingerprint: row.sql === undefined ? "" : fingerprint(row.fingerprint),
      Tags: tags(row),
      Measured: lines(row.measured),
      "From the plan": lines(row.estimated),
    }),
  ];
}

function told(story) {
  const others = [...new Set(story.causes.map((cause) => cause.id).filter(Boolean))];
  return [
    story.sql !== "" && html("pre", {}, story.sql),
    html("div", { class: "story" }, story.story.map((text) => html("p", {}, text))),
    definitions({
      Sent: moment(story.time),
      Fingerprint: fingerprint(story.fingerprint),
      "In its way": others.map((id) => [button("open-statement", { id }, `Query ${id}`), " "]),
    }),
  ];
}
