// Numbers, names and tables, as every part of the page writes them.

import { html } from "./dom.js";

const CHOSEN_COLOURS = 8; // in the style sheet; further hues are a golden angle apart
const colours = new Map();
const moreColours = new CSSStyleSheet();
document.adoptedStyleSheets = [moreColours];

// A queue keeps its colour for as long as the page is open.
export function colour(queue) {
  if (!colours.has(queue)) {
    const index = colours.size;
    colours.set(queue, `colour${index}`);
    if (index >= CHOSEN_COLOURS) {
      const hue = 20 + (index - CHOSEN_COLOURS) * 137.5;
      moreColours.insertRule(`.colour${index} { --colour: light-dark(oklch(45% 0.16 ${hue}), oklch(68% 0.17 ${hue})); }`);
    }
  }
  return colours.get(queue);
}

export function duration(seconds) {
  if (seconds === null) return "–";
  if (seconds < 0.9995) return `${+(seconds * 1000).toFixed(seconds < 0.00995 ? 1 : 0)} ms`;
  if (seconds < 59.5) return `${+seconds.toFixed(seconds < 9.95 ? 1 : 0)} s`;
  const whole = Math.round(seconds);
  const minutes = Math.floor(whole / 60);
  const [large, small] =
    minutes < 60
      ? [`${minutes} min`, whole % 60 && `${whole % 60} s`]
      : [`${Math.floor(minutes / 60)} h`, minutes % 60 && `${minutes % 60} min`];
  return small ? `${large} ${small}` : large;
}

const plain = new Intl.NumberFormat("en", { maximumFractionDigits: 2 });
const compact = new Intl.NumberFormat("en", { notation: "compact" });
export const number = (value) => plain.format(value);
export const brief = (value) => compact.format(value);
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export const clock = (time, seconds = true) =>
  new Date(time * 1000).toLocaleTimeString("en-GB", { timeStyle: seconds ? "medium" : "short" });

export const day = (time) =>
  new Date(time * 1000).toLocaleDateString("en-GB", { day: "numeric", month: "short" });
export const moment = (time, seconds = true) =>
  (day(time) === day(Date.now() / 1000) ? "" : `${day(time)} `) + clock(time, seconds);

const PRIORITIES = { 0.25: "lowest", 0.5: "low", 1: "normal", 2: "high", 4: "highest", 1024: "critical" };
export const priority = (value) => PRIORITIES[value] ?? `${number(value)} × normal`;

// A rule metric's value, with the unit that its name implies.
export function measurement(name, value) {
  if (name === "query_priority") return priority(value);
  if (name.endsWith("_time")) return duration(value);
  if (name.endsWith("_percent")) return `${number(Math.round(value))}%`;
  if (name.endsWith("row_count")) return counted(value, "row");
  return number(value) + (/_mb$|_blocks_/.test(name) ? " MB" : name.endsWith("_skew") ? " ×" : "");
}
export const measurements = (values) =>
  Object.entries(values).map(([name, value]) => `${name} = ${measurement(name, value)}`);

export const sentence = (text) => text[0].toUpperCase() + text.slice(1) + (text.endsWith(".") ? "" : ".");

export const under = (...text) => html("div", { class: "soft under" }, text);
export const button = (action, data, label, attributes = {}) => {
  const dataset = Object.entries(data).map(([name, value]) => [`data-${name}`, value]);
  return html("button", { type: "button", "data-do": action, ...Object.fromEntries(dataset), ...attributes }, label);
};
export const openStatement = (id, label = "Open") => button("open-statement", { id }, label);

export function actionBadge({ action, action_value: value, observed }) {
  const text = value ? `${action} ${value}` : action;
  if (observed) return badge(`would ${text}`, "observe");
  if (action === "none") return badge("no action");
  return badge(text, { abort: "bad", refuse: "bad", log: "" }[action] ?? "warn");
}

export const badge = (text, kind = "") => html("span", { class: `badge ${kind}` }, text);
export const soft = (...text) => html("span", { class: "soft" }, text);
export const empty = (text) => html("p", { class: "empty" }, text);

const filterBy = (field, value, attributes) =>
  button("filter", { [field]: value }, value, { ...attributes, title: `Show only ${value}` });
export const userName = (user) => filterBy("user", user, { class: "name" });
export const queueName = (queue) => filterBy("queue", queue, { class: `name dot ${colour(queue)}` });

// `columns` maps each class of cell to its heading. A row is a key, then one value for each column.
export function table(columns, rows) {
  const kinds = Object.keys(columns);
  const heading = (kind) => html("th", { class: kind, scope: "col" }, columns[kind]);
  const cell = (value, index) => html("td", { class: kinds[index] }, value);
  return html(
    "table",
    { class: "list" },
    html("thead", {}, html("tr", {}, kinds.map(heading))),
    html("tbody", {}, rows.map(([key, ...cells]) => html("tr", { "data-key": key }, cells.map(cell)))),
  );
}

// A table of figures, which on a phone scrolls sideways. A heading that starts with > is set right.
export function grid(headings, rows) {
  const kind = (index) => (headings[index].startsWith(">") ? "right" : headings[index] === "Statement" && "wide");
  const heading = (text, index) => html("th", { class: kind(index), scope: "col" }, text.replace(/^>/, ""));
  const line = (cells) => html("tr", {}, cells.map((cell, index) => html("td", { class: kind(index) }, cell)));
  const head = html("thead", {}, html("tr", {}, headings.map(heading)));
  return html("div", { class: "grid" }, html("table", {}, head, html("tbody", {}, rows.map(line))));
}

// Empty values are left out.
export function definitions(facts) {
  const present = Object.entries(facts).filter(([, value]) => value.length > 0);
  return html("dl", {}, present.map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]));
}
