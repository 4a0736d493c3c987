// The pictures that go with the next message: chosen, pasted or dropped.

import { byId, html } from "./dom.js";

const [chat, tray, chooser] = ["chat", "chat-pictures", "chat-file"].map(byId);

/** From each picture's place in the tray to the promise of its name and `data:` URL. */
const attached = new Map();

export const hasPictures = () => attached.size > 0;

/** Empties the tray. */
export function takePictures() {
  const pictures = [...attached.values()];
  attached.clear();
  tray.replaceChildren();
  return pictures;
}

export function preview({ name, url }) {
  return Object.assign(html("img.picture"), { src: url, alt: name, title: name });
}

function read(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ name: file.name, url: reader.result });
    reader.onerror = () => reject(new Error(`${file.name} cannot be read: ${reader.error.message}`));
    reader.readAsDataURL(file);
  });
}

function attach(files) {
  for (const file of files) {
    const place = Object.assign(html("button.quiet"), { type: "button", ariaLabel: `Remove ${file.name}` });
    place.onclick = () => attached.delete(place) && place.remove();
    const picture = read(file);
    picture.then((it) => place.append(preview(it), "×"), (error) => place.append(html("span.error", error.message)));
    attached.set(place, picture);
    tray.append(place);
  }
}

byId("chat-attach").onclick = () => chooser.click();
chooser.onchange = () => {
  attach(chooser.files);
  chooser.value = "";
};

chat.onpaste = (event) => {
  // An office program puts a picture of the copied text beside it.
  if (!event.clipboardData.files.length || event.clipboardData.types.includes("text/rtf")) return;
  event.preventDefault();
  attach(event.clipboardData.files);
};

chat.ondragover = (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
};

chat.ondrop = (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach(event.dataTransfer.files);
};
