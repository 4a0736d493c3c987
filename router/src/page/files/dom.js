// Builds elements. A string only ever becomes a text node, so nothing from the server can become markup.

export const byId = (id) => document.getElementById(id);

/** `name` is a tag with any classes, such as "p.muted". Children that are null or false are left out. */
export function html(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  element.append(...present(children));
  return element;
}

export function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => element.setAttribute(name, value));
  element.append(...children);
  return element;
}

/** Sets CSS variables, which the page's policy allows where it forbids style attributes. */
export function styled(element, variables) {
  Object.entries(variables).forEach(([name, value]) => element.style.setProperty(`--${name}`, value));
  return element;
}

/** Gives `parent` these children, and keeps those that have not changed, so that selected text stays selected. */
export function show(parent, ...children) {
  const wanted = present(children).map((child) => (child instanceof Node ? child : new Text(child)));
  wanted.forEach((child, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(child);
    else if (old.cloneNode().isEqualNode(child.cloneNode())) show(old, ...child.childNodes);
    else old.replaceWith(child);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

const TONES = {
  good: ["serving", "live"],
  bad: ["failed", "lost", "stuck", "orphaned", "set_aside", "offline"],
  plain: ["idle", "stopped", "unknown"],
};

/** A state in words and colour. Any that is not listed is on its way somewhere. */
export function badge(state, words = state.replaceAll("_", " ")) {
  const tone = Object.keys(TONES).find((name) => TONES[name].includes(state)) ?? "busy";
  return html(`span.badge.${tone}`, words);
}

export const number = (value) => value.toLocaleString(undefined, { maximumFractionDigits: value < 10 ? 1 : 0 });
export const percent = (part, whole) => `${Math.round((100 * part) / whole)}%`;
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

function present(children) {
  return children.flat().filter((child) => child != null && child !== false);
}
