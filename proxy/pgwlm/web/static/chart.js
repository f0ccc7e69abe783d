// A line for each queue, on a logarithmic scale: queues differ by orders of magnitude.

import { html, show, svg } from "./dom.js";
import { button, clock, colour, day, duration, empty, moment } from "./format.js";

const HEIGHT = 150;
const MARGIN = { top: 8, right: 8, bottom: 22, left: 50 };
const LEVELS = [0.001, 0.01, 0.1, 1, 10, 60, 600, 3600, 36_000, 360_000];
const TICK_SECONDS = [0.5, 1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720, 1440, 2880, 10080, 43200].map((minutes) => 60 * minutes);
const TICK_PIXELS = 90;
const DAY = 86_400;
const SHORTEST_SPAN = 120;

export class Chart {
  // `around` gives the period to look at for a point's time, or null if there is no such view.
  constructor(element, nothing, around) {
    Object.assign(this, { element, nothing, around, series: [], pointer: null, pinned: null });
    const place = (event) => event.clientX - element.getBoundingClientRect().left;
    const point = (pointer) => {
      this.pointer = pointer;
      this.draw();
    };
    element.onpointermove = (event) => point(event.target.closest("svg") ? place(event) : null);
    element.onpointerleave = () => point(null);
    // A finger has no hover, so a tap or a click pins the reading.
    element.onpointerup = (event) => {
      if (!event.target.closest("svg") || !this.nearest) return;
      const time = this.nearest(place(event));
      this.pinned = time === this.pinned ? null : time;
      this.draw();
    };
    new ResizeObserver(() => requestAnimationFrame(() => this.draw())).observe(element);
  }

  plot({ columns, queues }, column) {
    const at = columns.indexOf(column);
    this.series = queues
      .map(({ name, points }) => ({ name, points: points.map((point) => [point[0], point[at] ?? null]) }))
      .filter(({ points }) => points.some(([, value]) => value !== null));
    this.draw();
  }

  draw() {
    const { element, series } = this;
    if (series.length === 0) {
      show(element, empty(this.nothing()));
      return;
    }
    const width = element.clientWidth;
    const [left, right] = [MARGIN.left, width - MARGIN.right];
    const [top, bottom] = [MARGIN.top, HEIGHT - MARGIN.bottom];
    if (right <= left) return;

    const times = series.map(({ points }) => points.map(([time]) => time))
      .reduce((longest, each) => (each.length > longest.length ? each : longest));
    const end = times.at(-1);
    const span = Math.max(SHORTEST_SPAN, end - times[0]);
    const x = (time) => right - ((right - left) * (end - time)) / span;

    const peak = Math.max(...series.map(({ points }) => Math.max(...points.map(([, v]) => v))));
    const levels = LEVELS.filter((_, index) => index < 3 || LEVELS[index - 1] < peak);
    const height = (value) => Math.log(Math.max(1, value / LEVELS[0]));
    const y = (value) => bottom - ((bottom - top) * height(value)) / height(levels.at(-1));

    const step =
      TICK_SECONDS.find((each) => x(end) - x(end - each) >= TICK_PIXELS) ?? TICK_SECONDS.at(-1);
    const ticks = [];
    const zone = 60 * new Date(end * 1000).getTimezoneOffset();
    for (let time = Math.ceil((end - span - zone) / step) * step + zone; time <= end; time += step) {
      if (x(time) < right - TICK_PIXELS / 4) ticks.push(time);
    }

    // A spike is narrower than a finger, so the highest point within reach wins.
    this.nearest = (pointer) => {
      const pull = ([time, value]) => Math.abs(x(time) - pointer) + (12 * (y(value) - top)) / (bottom - top);
      const points = series.flatMap((line) => line.points).filter(([, value]) => value !== null);
      return points.reduce((a, b) => (pull(a) <= pull(b) ? a : b))[0];
    };
    if (!times.includes(this.pinned)) this.pinned = null;
    const chosen = this.pointer === null ? this.pinned : this.nearest(this.pointer);
    const period = this.pinned !== null && this.around(this.pinned);
    const reading = ({ points }) =>
      points.findLast(([time, value]) => (chosen === null ? value !== null : time === chosen));

    show(
      element,
      svg(
        "svg",
        { width, height: HEIGHT, "aria-hidden": "true" },
        levels.map((level, index) => [
          svg("line", { x1: left, x2: right, y1: y(level), y2: y(level) }),
          svg("text", { x: left - 8, y: y(level) + 4, class: "level" }, index ? "" : "≤", duration(level)),
        ]),
        ticks.map((time) => svg("text", { x: x(time), y: HEIGHT - 4 }, step < DAY ? clock(time, step < 60) : day(time))),
        chosen !== null && svg("line", { x1: x(chosen), x2: x(chosen), y1: top, y2: bottom, class: "chosen" }),
        series.map((line) => {
          const [time, value = null] = reading(line) ?? [];
          return svg(
            "g",
            { class: colour(line.name) },
            svg("path", { d: path(line.points, x, y) }),
            value !== null && svg("circle", { cx: x(time), cy: y(value), r: 3 }),
          );
        }),
      ),
      html(
        "div",
        { class: "legend" },
        series.map((line) =>
          html(
            "span",
            { class: `dot ${colour(line.name)}` },
            `${line.name} `,
            html("b", {}, duration(reading(line)?.[1] ?? null)),
          ),
        ),
        chosen !== null && html("span", { class: "soft" }, `at ${moment(chosen)}`),
        period && button("look-at", period, `Look into ${moment(this.pinned, false)}`, { class: "primary" }),
      ),
    );
  }
}

// The line breaks where no statement ended. "h0" draws a point that stands alone.
function path(points, x, y) {
  const steps = points.map(([time, value], index) => {
    if (value === null) return "";
    const place = `${x(time).toFixed(1)} ${y(value).toFixed(1)}`;
    return (points[index - 1]?.[1] ?? null) === null ? `M${place}h0` : `L${place}`;
  });
  return steps.join("");
}
