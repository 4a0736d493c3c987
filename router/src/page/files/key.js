// The API key: asking for it, and keeping it for as long as the tab lives.

import { byId } from "./dom.js";

const STORED_AS = "flotilla-api-key";
let key = withStorage((storage) => storage.getItem(STORED_AS));

export const currentKey = () => key;

/** Resolves once the user has entered a key. */
export async function askForKey() {
  const [form, input, error] = ["key-form", "key", "key-error"].map(byId);
  error.textContent = key ? "The server did not accept that key." : "";
  keep(null);
  form.hidden = false;
  input.focus();
  await new Promise((resolve) => {
    form.onsubmit = (event) => {
      event.preventDefault();
      if (/^[!-~]+$/.test(input.value.trim())) resolve();
      else error.textContent = "A key has no spaces, and only ASCII characters.";
    };
  });
  keep(input.value.trim());
  form.reset();
  form.hidden = true;
}

function keep(value) {
  key = value;
  byId("forget-key").hidden = !key;
  withStorage((storage) => (key ? storage.setItem(STORED_AS, key) : storage.removeItem(STORED_AS)));
}

// A browser that blocks cookies throws at the mere mention of storage.
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

keep(key);
byId("forget-key").onclick = () => {
  keep(null);
  location.reload();
};
