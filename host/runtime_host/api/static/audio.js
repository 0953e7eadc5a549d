// Upload a recording, and show its transcript as it is made.

import { $, acceptDrops, announce, button, copyButton, make, offerKind, tell } from "./dom.js";
import { events } from "./server.js";
import { bytes, clock, rounded, seconds } from "./units.js";

const [form, player, problem, heard] = ["audio-form", "player", "audio-problem", "heard"].map($);
let file = null;
let running = null;

export function offerModels(models) {
  offerKind($("audio-model"), $("no-speech"), models, "speech");
}

function choose([chosen]) {
  if (!chosen) return;
  running?.abort();
  file = chosen;
  URL.revokeObjectURL(player.src);
  player.src = URL.createObjectURL(file);
  player.hidden = $("transcript").hidden = true;
  $("audio-name").textContent = file.name;
  $("audio-size").textContent = bytes(file.size);
  tell(problem);
}

async function transcribe(signal) {
  const body = new FormData(form);
  const path = `v1/audio/${body.get("task")}`;
  body.delete("task");
  const fields = { model: $("audio-model").value, response_format: "srt", stream: true, file };
  for (const [name, value] of Object.entries(fields)) body.set(name, value);
  for (const id of ["segments", "transcript-actions", "transcript-facts"]) $(id).replaceChildren();
  heard.removeAttribute("value");
  heard.hidden = $("transcript").hidden = false;
  const began = performance.now();
  let text = "";
  for await (const event of events(path, { body, signal })) {
    if (event.type === "transcript.text.done") return finish(event, text.trim(), (performance.now() - began) / 1000);
    const { start, end, text: words } = event.segment;
    const play = button(clock(start), () => ((player.currentTime = start), player.play()));
    Object.assign(play, { disabled: player.hidden, title: "Play from here" });
    $("segments").append(make("li", play, make("span", { dir: "auto" }, words.trim())));
    if (player.duration) heard.value = end / player.duration;
    text += words;
  }
  throw new Error("The transcript ended early.");
}

function finish({ text: subtitles, languages, duration }, text, spent) {
  const href = `data:text/plain;charset=utf-8,${encodeURIComponent(subtitles)}`;
  const save = make("a.button.quiet", { href, download: file.name.replace(/(\.\w+)?$/, ".srt") }, "Save subtitles");
  if (text)
    $("transcript-actions").append(
      copyButton(() => text),
      save,
    );
  const line = [
    !text && "No speech was heard",
    ...languages.map(({ code }) => `Language ${code}`),
    `${clock(duration)} of audio in ${seconds(spent)}`,
    `${rounded(duration / spent)}×\u00a0real\u00a0time`,
  ];
  announce(($("transcript-facts").textContent = line.filter(Boolean).join(" · ")));
}

form.onsubmit = async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  if (!file) return tell(problem, "Choose a recording first.");
  const { signal } = (running = new AbortController());
  tell(problem);
  $("transcribe").textContent = "Stop";
  await transcribe(signal).catch((error) => {
    if (!signal.aborted) tell(problem, error.message);
    $("transcript-facts").textContent = "It stopped here, before the end.";
    $("transcript").hidden ||= !$("segments").children.length;
  });
  [running, heard.hidden, $("transcribe").textContent] = [null, true, "Start"];
};
player.onloadedmetadata = () => (player.hidden = false); // The server reads more formats than a browser plays.
$("audio-file").onchange = ({ target }) => choose(target.files);
acceptDrops($("audio-view"), choose);
