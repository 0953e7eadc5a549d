// A plot of the last two minutes. Its legend gives the latest values, or those under the pointer.

import { make, write } from "./dom.js";

export const WINDOW = 120;
const LONGEST_GAP = 5; // Seconds. A line is broken where the server did not answer, or the browser put the tab to sleep.

function svg(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

/** The least of 1, 2, 4, 6, 8 or 10 times a power of ten that is at least `value`. Half of each is round too. */
function ceiling(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 4, 6, 8, 10].find((step) => step * power >= value * (1 - 1e-9));
}

export class Plot {
  #ticks = [0, 1, 2].map(() => make("span"));
  #cursor = svg("path", { class: "cursor" });
  #points = [];
  #pointer = null;

  /** `series` maps each name to a function of a point, whose result is NaN where there is no value. */
  constructor({ title, unit, series, format, least, dots }) {
    Object.assign(this, { title: `${title} ${unit}`, format, least, dots });
    this.canvas = svg("svg", { viewBox: `0 0 ${WINDOW} 100`, preserveAspectRatio: "none", role: "img" });
    this.series = Object.entries(series).map(([name, value], index) => {
      const [area, line] = ["area", dots ? "dots" : "line"].map((kind) =>
        svg("path", { class: `${kind} series${index}` }),
      );
      const readout = make("b");
      this.canvas.prepend(area, line);
      return { name, value, area, line, readout, key: make(`span.key.series${index}`, `${name} `, readout) };
    });
    this.canvas.prepend(svg("path", { class: "grid", d: [0, 50, 100].map((y) => `M0 ${y}H${WINDOW}`).join("") }));
    this.canvas.append(this.#cursor);
    this.canvas.onpointermove = ({ offsetX }) => this.#point(WINDOW * (1 - offsetX / this.canvas.clientWidth));
    this.canvas.onpointerleave = () => this.#point(null);
    this.element = make(
      "figure.card.plot",
      make(
        "figcaption",
        make("h2", title, make("span.faint", ` ${unit}`)),
        make(
          "div.row",
          this.series.map((each) => each.key),
        ),
      ),
      make("div.ticks", { ariaHidden: "true" }, this.#ticks),
      this.canvas,
      make(
        "div.times",
        { ariaHidden: "true" },
        ["2 min ago", "1 min", "now"].map((text) => make("span", text)),
      ),
    );
  }

  /** Each point has its `age` in seconds, oldest first. */
  draw(points) {
    this.#points = points;
    const peaks = this.series.map(({ value }) => Math.max(0, ...points.map(value).filter(Number.isFinite)));
    const top = ceiling(Math.max(this.least, ...peaks));
    this.#ticks.forEach((tick, index) => write(tick, this.format(top * (1 - index / 2))));
    for (const { value, area, line } of this.series) {
      const runs = [];
      points
        .filter((point) => Number.isFinite(value(point)))
        .forEach((point, index, all) => {
          if (this.dots || !index || all[index - 1].age - point.age > LONGEST_GAP) runs.push([]);
          runs.at(-1).push([WINDOW - point.age, 100 * (1 - value(point) / top)]);
        });
      line.setAttribute("d", runs.map((run) => `M${run.join("L")}h0`).join(""));
      area.setAttribute("d", runs.map((run) => `M${run[0][0]},100L${run.join("L")}V100z`).join(""));
    }
    const told = this.series.map(({ name }, index) => `${name} peaked at ${this.format(peaks[index])}`);
    this.canvas.ariaLabel = `${this.title}, in the last two minutes: ${told.join(", ")}`;
    this.#point(this.#pointer);
  }

  #point(age) {
    this.#pointer = age;
    for (const { value, readout } of this.series) {
      const distance = (point) => Math.abs(point.age - age);
      const [nearest] = this.#points
        .filter((point) => Number.isFinite(value(point)))
        .sort((a, b) => distance(a) - distance(b));
      write(readout, nearest ? this.format(value(nearest)) : "–");
      this.#cursor.setAttribute("d", nearest && age !== null ? `M${WINDOW - nearest.age} 0V100` : "");
    }
  }
}
