// The message that is being written: its text and its images.

import { $, acceptDrops, button, kept, make, tell } from "./dom.js";

const draft = $("draft");
let images = [];

/** Empties the composer. Returns the content of a message, or nothing if it was blank. */
export function take() {
  const text = draft.value.trim() && draft.value;
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  if (!text && !parts.length) return null;
  draft.value = "";
  changed([]);
  return parts.length ? parts.concat(text ? { type: "text", text } : []) : text;
}

/** Puts content before whatever has been written since. */
export function put(content) {
  const parts = typeof content === "string" ? [{ text: content }] : content;
  draft.value = [...parts.map((part) => part.text), draft.value].filter(Boolean).join("\n");
  changed([...parts.flatMap((part) => part.image_url?.url ?? []), ...images]);
}

async function attach(files) {
  tell($("chat-problem"));
  for (const file of files) {
    try {
      if (!file.type.startsWith("image/")) throw new Error("It is not an image. Recordings go under Audio.");
      const url = await dataUrl(file);
      changed([...images, url]);
    } catch (error) {
      tell($("chat-problem"), `${file.name} was not attached. ${error.message}`);
    }
  }
}

function dataUrl(file) {
  const reader = new FileReader();
  reader.readAsDataURL(file);
  return new Promise((resolve, reject) => {
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
  });
}

function changed(urls) {
  images = urls;
  const items = images.map((src, index) => {
    const remove = button("×", () => (changed(images.toSpliced(index, 1)), draft.focus()), "button");
    remove.ariaLabel = `Remove image ${index + 1}`;
    return make("li", make("img", { src, alt: `Image ${index + 1}` }), remove);
  });
  $("attachments").replaceChildren(...items);
  draft.oninput();
}

draft.value = kept.get("draft") ?? "";
draft.oninput = () => kept.set("draft", draft.value);
draft.onpaste = (event) => {
  if (event.clipboardData.types.includes("text/plain")) return; // Office programs add a picture of the text.
  attach([...event.clipboardData.files]);
};
$("attach").onclick = () => $("image-files").click();
$("image-files").onchange = ({ target }) => {
  attach([...target.files]);
  target.value = "";
};
acceptDrops($("chat-view"), attach);
