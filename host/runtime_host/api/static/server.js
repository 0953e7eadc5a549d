// Calls to the server, with the credential that each needs. Paths are relative, so a proxy may add a prefix.

import { $, kept, tell } from "./dom.js";

const SESSION = "v1.session";
const SESSION_PATH = "admin/console/session";

/** It tells of "access" when a credential comes or goes. */
export const news = new EventTarget();
const changed = () => news.dispatchEvent(new Event("access"));
addEventListener("storage", changed);

export const signedIn = () => SESSION in localStorage;

export async function signIn(link) {
  const response = await send(SESSION_PATH, link, { method: "POST" });
  if (response.status === 401) throw new Error("That link has been used, or has expired.");
  localStorage.setItem(SESSION, (await (await checked(response)).json()).token);
  changed();
}

export async function signOut() {
  await call(SESSION_PATH, { method: "DELETE" }).finally(forgetSession);
}

function forgetSession() {
  localStorage.removeItem(SESSION);
  changed();
}

/** Resolves to whether a key was given. */
export function askForKey(problem) {
  const dialog = $("key-dialog");
  $("change-key").hidden = false;
  if (!dialog.open) {
    tell($("key-problem"), problem);
    $("key").value = dialog.returnValue = "";
    dialog.showModal();
  }
  return new Promise((resolve) =>
    dialog.addEventListener("close", () => resolve(!!dialog.returnValue), { once: true }),
  );
}

$("change-key").hidden = !kept.get("key");
$("key-dialog").addEventListener("close", ({ target }) => {
  if (!target.returnValue) return;
  kept.set("key", $("key").value.trim());
  changed();
});

/** Throws the server's own words if it refuses. Unless `quiet`, it asks for an API key when one is needed. */
export async function call(path, { quiet, ...request } = {}) {
  const admin = path.startsWith("admin/");
  for (;;) {
    const credential = admin ? localStorage.getItem(SESSION) : kept.get("key");
    const response = await send(path, credential, request);
    if (response.status === 401) {
      if (admin && credential === localStorage.getItem(SESSION)) forgetSession();
      if (!admin && !quiet && (await askForKey(credential ? "The server does not know that key." : ""))) continue;
      throw new Error(admin ? "" : "This server needs an API key.");
    }
    return checked(response);
  }
}

export const read = async (path, request) => (await call(path, request)).json();

/** The events of a stream. One that is an error is thrown. */
export async function* events(path, request) {
  const reader = (await call(path, request)).body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ;) {
    const { value, done } = await reader.read().catch((error) => lost(error, request));
    if (done) return;
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: {"))) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

async function send(path, credential, { body, ...request }) {
  // A header is bytes, which fetch takes as Latin-1.
  const headers = credential
    ? { authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(credential))}` }
    : {};
  if (body?.constructor === Object) [body, headers["content-type"]] = [JSON.stringify(body), "application/json"];
  const response = await fetch(path, { method: body ? "POST" : "GET", body, headers, ...request }).catch((error) =>
    lost(error, request),
  );
  $("offline").hidden = true;
  return response;
}

function lost(error, { signal }) {
  if (signal?.aborted) throw error;
  $("offline").hidden = false;
  throw new Error("The connection to the server was lost.");
}

async function checked(response) {
  if (response.ok) return response;
  const answer = await response.json().catch(() => null);
  throw new Error(answer?.error?.message ?? `The server answered ${response.status} ${response.statusText}.`);
}

/** Run `task` each second that it is `wanted()`, never twice at once. */
export async function poll(wanted, task) {
  for (;;) {
    const second = new Promise((resolve) => setTimeout(resolve, 1000));
    if (wanted()) await task();
    await second;
  }
}
