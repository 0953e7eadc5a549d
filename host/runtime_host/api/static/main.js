// Which view is shown, and who is signed in.

import * as activity from "./activity.js";
import * as audio from "./audio.js";
import * as backends from "./backends.js";
import * as chat from "./chat.js";
import { $, copyButton, make, tell } from "./dom.js";
import * as models from "./models.js";
import { askForKey, news, poll, read, signedIn, signIn, signOut } from "./server.js";

const VIEWS = { chat, audio, models, backends, activity };
let current = "chat";

async function navigate() {
  const [name, link] = location.hash.slice(1).split("=");
  if (Object.hasOwn(VIEWS, name)) current = name;
  tell($("link-problem"));
  if (name === "link") {
    history.replaceState(null, "", `#${current}`);
    await signIn(link).catch((error) => {
      if (!signedIn()) tell($("link-problem"), `${error.message} For a fresh one, run: ${command}`);
    });
  }
  show();
}

function show() {
  const locked = "admin" in $(`${current}-view`).dataset && !signedIn();
  for (const view of document.querySelectorAll(".view"))
    view.hidden = view.id !== `${locked ? "locked" : current}-view`;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${current}` ? "page" : null;
  document.title = `${$(`${current}-title`).textContent} · runtime-host`;
  $("sign-out").hidden = !signedIn();
  if (!locked) VIEWS[current].shown?.();
  listModels(true);
}

async function listModels(quiet) {
  const listing = await read("v1/models", { quiet }).catch(() => null);
  if (listing) for (const view of [chat, audio]) view.offerModels(listing.data);
}

const command = `runtime-host console${location.port && location.port !== "8000" ? ` --port ${location.port}` : ""}`;
$("link-command").append(
  make("code", command),
  copyButton(() => command),
);
$("change-key").onclick = () => askForKey();
$("sign-out").onclick = () => signOut().catch(() => {}); // If the server has gone, so has the session.
addEventListener("hashchange", navigate);
addEventListener("focus", () => listModels(true));
news.addEventListener("access", show);
await navigate();
poll(
  () => !$("offline").hidden,
  () => listModels(true),
);
await listModels(false);
