// The timeline's canvas. Times are microseconds from the data's origin.

import { h } from "./dom.js";
import { dateTime, duration, nodeName } from "./format.js";
import { href } from "./url.js";

const WIDEST_GUTTER = 260; // For the workers' names.
const AXIS = 26;
const ROW = 24;
const TALLEST = 8000; // With very many workers, rows get thinner.
const NARROWEST_SPAN = 50;
const COLOURS = ["#1b9aa5", "#7f62d9", "#3f7fe0", "#4f5bb5", "#3aa165", "#b85fb0", "#6f8496", "#8a9a22"];
export const OUTCOME_COLOURS = { "Failed or lost": "#e0485a", "Retried or preempted": "#f0852d" };
const [FAILED, RERUN] = Object.values(OUTCOME_COLOURS);

// By the letter that the server gives each attempt. Those with a colour are never painted over.
const OUTCOMES = {
  d: { words: "took" },
  r: { words: "running for" },
  c: { words: "cancelled after" },
  f: { words: "failed after", colour: FAILED },
  l: { words: "lost with its owner after", colour: FAILED },
  a: { words: "failed and was retried after", colour: RERUN },
  p: { words: "preempted after", colour: RERUN },
};

/** The letter is a capital if the attempt's times are estimates. */
function outcomeOf(letter) {
  return OUTCOMES[letter] ?? OUTCOMES[letter.toLowerCase()];
}

/** The first index whose value is above the target. */
function bisect(values, target) {
  let [low, high] = [0, values.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (values[middle] > target) high = middle;
    else low = middle + 1;
  }
  return low;
}

export class Tracks {
  canvas = h("canvas", { role: "img", "aria-label": "Tasks over time, by worker" });
  tip = h(".tip", { hidden: true });
  #onDrawn;
  #colours = new Map();
  #data;
  #end = 1;
  #window = null; // [from, to], or null for all.
  #drag = null;
  #gutter = WIDEST_GUTTER;
  #width = 1; // Kept, because reading it from the canvas for every task is slow.

  /** `onDrawn(count, span, start)` hears how many tasks are in view, over how long and from when. */
  constructor(onDrawn) {
    this.#onDrawn = onDrawn;
    const { canvas } = this;
    canvas.addEventListener("wheel", (event) => {
      if (event.offsetX < this.#gutter) return;
      event.preventDefault();
      this.zoom(1.002 ** event.deltaY, (event.offsetX - this.#gutter) / this.#width);
    }, { passive: false });
    canvas.onpointerdown = (event) => {
      canvas.setPointerCapture(event.pointerId);
      this.#drag = { x: event.clientX, range: this.#range };
    };
    canvas.onpointermove = (event) => (this.#drag ? this.#pan(event) : this.#hover(event));
    canvas.onpointerup = (event) => {
      const found = this.#drag && Math.abs(event.clientX - this.#drag.x) < 3 && this.#find(event);
      this.#drag = null;
      if (found) this.#open(found);
    };
    canvas.onpointercancel = () => (this.#drag = null);
    canvas.onpointerleave = () => (this.tip.hidden = true);
    new ResizeObserver(() => requestAnimationFrame(() => this.#draw())).observe(canvas);
    addEventListener("resize", () => this.#draw());
  }

  show(data) {
    const shift = this.#data ? (this.#data.origin - data.origin) * 1e6 : 0;
    this.#window &&= this.#window.map((time) => time + shift);
    this.#data = data;
    this.#end = data.tracks.reduce((end, track) => Math.max(end, track.starts.at(-1) + track.lengths.at(-1)), NARROWEST_SPAN);
    this.#draw();
  }

  colourOf(name) {
    if (!this.#colours.has(name)) this.#colours.set(name, COLOURS[this.#colours.size % COLOURS.length]);
    return this.#colours.get(name);
  }

  zoom(factor, anchor = 0.5) {
    const [from, to] = this.#range;
    const span = Math.max(NARROWEST_SPAN, (to - from) * factor);
    this.#look(from + (to - from - span) * anchor, span);
  }

  showAll() {
    this.#look(0, Infinity);
  }

  get #range() { return this.#window ?? [0, this.#end]; }
  get #rowHeight() { return Math.min(ROW, TALLEST / this.#data.tracks.length); }

  #look(from, span) {
    const start = Math.max(0, Math.min(from, this.#end - span));
    this.#window = span < this.#end ? [start, start + span] : null;
    this.#draw();
  }

  #pan(event) {
    const [from, to] = this.#drag.range;
    this.tip.hidden = true;
    this.#look(from - ((event.clientX - this.#drag.x) / this.#width) * (to - from), to - from);
  }

  #find({ offsetX, offsetY }) {
    const [from, to] = this.#range;
    const perPixel = (to - from) / this.#width;
    const time = from + (offsetX - this.#gutter) * perPixel;
    const track = offsetX >= this.#gutter && this.#data.tracks[Math.floor((offsetY - AXIS) / this.#rowHeight)];
    const i = track ? bisect(track.starts, time + perPixel) - 1 : -1;
    return i >= 0 && time - perPixel <= track.starts[i] + track.lengths[i] && { track, i };
  }

  #hover(event) {
    const { track, i } = this.#find(event);
    this.tip.hidden = !track;
    this.canvas.style.cursor = track ? "pointer" : "";
    if (!track) return;
    const letter = track.states[i];
    const outcome = outcomeOf(letter).words + (letter in OUTCOMES ? "" : " about");
    const began = dateTime(this.#data.origin * 1000 + track.starts[i] / 1000);
    this.tip.textContent = `${this.#data.names[track.names[i]]}\n${began}, ${outcome} ${duration(track.lengths[i] / 1e6)}`;
    Object.assign(this.tip.style, { left: `${Math.min(event.clientX + 12, innerWidth - 240)}px`, top: `${event.clientY + 14}px` });
  }

  #open({ track, i }) {
    const number = track.numbers[i] < 0 ? "f".repeat(16) : track.numbers[i].toString(16).padStart(16, "0");
    this.tip.hidden = true;
    location.hash = href("task", { id: number + this.#data.owners[track.owners[i]] });
  }

  #draw() {
    const { canvas } = this;
    if (!this.#data || !canvas.clientWidth) return;
    const [from, to] = this.#range;
    this.#gutter = Math.min(WIDEST_GUTTER, canvas.clientWidth / 3);
    this.#width = Math.max(1, canvas.clientWidth - this.#gutter);
    const height = AXIS + this.#data.tracks.length * this.#rowHeight;
    canvas.style.height = `${height}px`;
    Object.assign(canvas, { width: canvas.clientWidth * devicePixelRatio, height: height * devicePixelRatio });
    const pen = canvas.getContext("2d");
    const style = getComputedStyle(canvas);
    const x = (time) => this.#gutter + ((time - from) / (to - from)) * this.#width;
    const faint = (alpha, draw) => {
      Object.assign(pen, { globalAlpha: alpha, fillStyle: style.color });
      draw();
      pen.globalAlpha = 1;
    };
    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(pen, { font: `12px ${style.fontFamily}`, textBaseline: "middle" });
    const rough = ((to - from) / this.#width) * 110;
    const power = 10 ** Math.floor(Math.log10(rough));
    const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
    for (let time = Math.ceil(from / step) * step; time < to; time += step) {
      faint(0.1, () => pen.fillRect(x(time), 4, 1, height));
      faint(0.65, () => pen.fillText(`${(time / 1e6).toFixed(Math.max(0, 6 - Math.floor(Math.log10(step))))} s`, x(time) + 5, 12));
    }
    let count = 0;
    this.#data.tracks.forEach((track, row) => {
      const top = AXIS + row * this.#rowHeight;
      if (track.node !== this.#data.tracks[row - 1]?.node) faint(0.15, () => pen.fillRect(0, top, this.#gutter + this.#width, 1));
      if (this.#rowHeight >= 12) faint(0.7, () => pen.fillText(`${nodeName(track.node).slice(0, 14)}  ${track.title}`, 0, top + this.#rowHeight / 2, this.#gutter - 12));
      count += this.#drawTrack(pen, track, top, x);
    });
    this.#onDrawn(count, duration((to - from) / 1e6), dateTime(this.#data.origin * 1000 + from / 1000));
  }

  /** Paints each pixel once, however many tasks fall on it, but never hides a failure. */
  #drawTrack(pen, { starts, lengths, names, states }, top, x) {
    const [from, to] = this.#range;
    const [height, last] = [this.#rowHeight, bisect(starts, to)];
    let first = Math.max(0, bisect(starts, from) - 1);
    if (starts[first] + lengths[first] < from) first += 1;
    let painted = 0;
    for (let i = first; i < last; i++) {
      const left = Math.max(this.#gutter, x(starts[i]));
      const right = Math.min(this.#gutter + this.#width, x(starts[i] + lengths[i]));
      const { colour } = outcomeOf(states[i]);
      if (right <= painted && !colour) continue;
      const [name, width] = [this.#data.names[names[i]], right - left];
      const start = width < 1 ? Math.max(painted - (colour ? 1 : 0), Math.floor(left)) : left;
      const drawn = width > 4 ? width - 1 : Math.max(1, width);
      pen.fillStyle = colour ?? this.colourOf(name);
      pen.fillRect(start, top + height * 0.14, drawn, height * 0.76);
      painted = start + drawn;
      if (height >= 12 && width > 30 && pen.measureText(name).width < width - 10) {
        pen.fillStyle = "#fff";
        pen.fillText(name, left + 5, top + height * 0.54);
      }
    }
    return Math.max(0, last - first);
  }
}
