// A conversation with any of the cluster's models.

import { streamChat } from "./api.js";
import { byId, counted, html, number, show } from "./dom.js";
import { hasPictures, preview, takePictures } from "./pictures.js";

const [picker, log, form, input, send] = ["model", "log", "form", "input", "send"].map((part) => byId(`chat-${part}`));
/** How near the end, in pixels, a reader must be for the log to follow the answer. */
const FOLLOWING_DISTANCE = 40;
const LEAST_PAUSE_MS = 30;

let messages = [];
/** Stops the answer that is being written, if there is one. */
let answering = null;

export function offerModels({ models }) {
  const chosen = picker.value;
  show(picker, models.map(({ name }) => new Option(name, name)));
  if (picker.value !== chosen && models.some(({ name }) => name === chosen)) picker.value = chosen;
  send.disabled = !models.length && !answering;
}

async function converse(question, attachments) {
  const conversation = messages;
  const asked = { role: "user", content: question };
  const [answer, note] = [new Text(), html("p.note.muted", "Waiting for the first token")];
  const shown = bubble("user", question);
  log.append(shown, bubble("assistant", answer), note);
  log.scrollTop = log.scrollHeight;
  setAnswering(new AbortController());
  try {
    const pictures = await Promise.all(attachments);
    if (pictures.length) asked.content = partsOf(pictures, question);
    shown.prepend(...pictures.map(preview).map(followedOnceLoaded));
    await write(answer, note, streamChat(picker.value, [...conversation, asked], answering.signal));
  } catch (error) {
    const wasStopped = error.name === "AbortError";
    following(() => note.replaceWith(wasStopped ? html("p.note.muted", "Stopped") : html("p.note.error", error.message)));
  }
  setAnswering(null);
  // Templates expect the turns to alternate, so a question that got nothing is forgotten.
  if (answer.data) conversation.push(asked, { role: "assistant", content: answer.data });
  else answer.parentNode.remove();
}

function partsOf(pictures, text) {
  const parts = pictures.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return text ? [...parts, { type: "text", text }] : parts;
}

/** A picture has no height until then. */
function followedOnceLoaded(picture) {
  return Object.assign(picture, { onload: () => (log.scrollTop = log.scrollHeight) });
}

async function write(answer, note, chunks) {
  const start = performance.now();
  let [first, wasCut, unshown, timer, pause] = [null, false, "", null, 0];
  // Laying out a long answer for each of a fast model's tokens would freeze the page, so it rests between.
  const flush = () => {
    const began = performance.now();
    following(() => answer.appendData(unshown));
    clearTimeout(timer);
    [unshown, timer, pause] = ["", null, Math.max(LEAST_PAUSE_MS, 4 * (performance.now() - began))];
  };
  try {
    for await (const { choices: [choice], usage } of chunks) {
      wasCut ||= choice?.finish_reason === "length";
      if (usage) following(() => show(note, figures(usage.completion_tokens, start, first, wasCut)));
      if (!choice?.delta.content) continue;
      if (!first) show(note);
      first ??= performance.now();
      unshown += choice.delta.content;
      timer ??= setTimeout(flush, pause);
    }
  } finally {
    flush();
  }
}

function figures(tokens, start, first, wasCut) {
  const seconds = (performance.now() - first) / 1000;
  return [
    counted(tokens, "token"),
    first && `first after ${number(first - start)} ms`,
    first && tokens > 1 && seconds > 0 && `${number((tokens - 1) / seconds)} tokens/s`,
    wasCut && "cut at the length limit",
  ].filter(Boolean).join(" · ");
}

function bubble(role, content) {
  return Object.assign(html(`p.message.${role}`, content), { dir: "auto" });
}

function following(change) {
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < FOLLOWING_DISTANCE;
  change();
  if (isAtEnd) log.scrollTop = log.scrollHeight;
}

function setAnswering(controller) {
  answering = controller;
  send.textContent = controller ? "Stop" : "Send";
  log.ariaBusy = String(Boolean(controller));
}

form.onsubmit = (event) => {
  event.preventDefault();
  if (answering) return answering.abort();
  const question = input.value.trim();
  if (!(question || hasPictures()) || !picker.value) return;
  input.value = "";
  converse(question, takePictures());
};

input.onkeydown = (event) => {
  // While an input method composes a character, Enter belongs to it.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!answering) form.requestSubmit();
};

byId("chat-clear").onclick = () => {
  answering?.abort();
  messages = [];
  takePictures();
  log.replaceChildren();
};
