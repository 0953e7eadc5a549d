// Totals and plots, from /admin/stats. It is read in every view, so the plots have a past when they are opened.

import { $, facts, offer } from "./dom.js";
import { Plot, WINDOW } from "./plot.js";
import { poll, read, signedIn } from "./server.js";
import { clock, count, percent, rounded, seconds } from "./units.js";

const rate = (figure) => (point) => point.change(figure) / point.interval;
const mean = (name) => (point) => point.change((model) => model[name].sum) / point.change((model) => model[name].count);
const level = (name) => (point) => point.total((model) => model[name]);
const pool = (name) => (point) =>
  level(name)(point) / point.total((model) => model.kv_pages_held + model.kv_pages_cached + model.kv_pages_free);

const PLOTS = [
  {
    title: "Throughput",
    unit: "tokens a second",
    series: { Generated: rate((model) => model.completion_tokens) },
    least: 10,
  },
  {
    title: "Prompts",
    unit: "tokens a second",
    series: {
      Read: rate((model) => model.prompt_tokens),
      "From the cache": rate((model) => model.cached_tokens),
    },
    least: 10,
  },
  {
    title: "Latency",
    unit: "to the first token",
    series: { Mean: mean("first_token_seconds") },
    format: seconds,
    least: 0.01,
    dots: true,
  },
  {
    title: "Latency",
    unit: "of each later token",
    series: { Mean: mean("per_token_seconds") },
    format: seconds,
    least: 0.002,
    dots: true,
  },
  { title: "Lanes", unit: "replies", series: { Running: level("lanes"), Queued: level("queue") }, least: 2 },
  {
    title: "Cache",
    unit: "share of the KV pool",
    series: { "In use": pool("kv_pages_held"), "Kept for reuse": pool("kv_pages_cached") },
    format: percent,
    least: 0.01,
  },
].map((plot) => new Plot({ format: rounded, ...plot }));

const chosen = $("activity-model");
let samples = [];

async function sample() {
  const stats = await read("admin/stats").catch(() => null); // The page tells of a lost server or session itself.
  if (!stats) return;
  const recent = ({ uptime_seconds: time }) => time < stats.uptime_seconds && time >= stats.uptime_seconds - WINDOW;
  samples = [...samples.filter(recent), stats];
  if (!$("activity-view").hidden) shown();
}

function total(stats, figure) {
  const models = Object.entries(stats.models).filter(([name]) => [name, ""].includes(chosen.value));
  return models.reduce((sum, [, model]) => sum + figure(model), 0);
}

export function shown() {
  const last = samples.at(-1);
  if (!last) return;
  offer(chosen, ["", ...Object.keys(last.models)], null, (name) => name || "All models");
  const points = samples.map((stats, index) => {
    const before = samples[index - 1] ?? stats;
    return {
      age: last.uptime_seconds - stats.uptime_seconds,
      interval: stats.uptime_seconds - before.uptime_seconds,
      total: (figure) => total(stats, figure),
      change: (figure) => total(stats, figure) - total(before, figure),
    };
  });
  for (const plot of PLOTS) plot.draw(points);
  const of = (name) => total(last, (model) => model[name]);
  const share = (part, whole) => (of(whole) ? percent(of(part) / of(whole)) : "–");
  const totals = facts({
    Replies: count(total(last, (model) => model.replies.completed)),
    Failed: count(total(last, (model) => model.replies.failed)),
    "Tokens out": count(of("completion_tokens")),
    "Cache hits": share("cached_tokens", "prompt_tokens"),
    "Drafts kept": share("accepted_tokens", "drafted_tokens"),
    Uptime: clock(last.uptime_seconds),
  });
  $("totals").replaceChildren(...totals);
}

$("plots").append(...PLOTS.map((plot) => plot.element));
chosen.onchange = shown;
poll(signedIn, sample);
