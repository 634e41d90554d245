// Builds and updates elements. Text only ever becomes text nodes, so nothing from a job is parsed as HTML.

import { printable } from "./format.js";

export const byId = (id) => document.getElementById(id);

/** Children that are false, null or undefined are left out, and lists are flattened. */
export function element(tag, attributes, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  for (const child of children.flat(Infinity)) {
    if (child instanceof Node) made.append(child);
    else if (child || child === 0) made.append(printable(String(child)));
  }
  return made;
}

export const span = (style, ...children) => element("span", { class: style }, children);
export const div = (style, ...children) => element("div", { class: style }, children);

/** Makes `parent` hold `children`. It changes only what differs, so that focus, clicks and selections last. */
export function show(parent, ...children) {
  match(parent, element("div", {}, children));
}

function match(shown, wanted) {
  const children = [...wanted.childNodes];
  while (shown.childNodes.length > children.length) shown.lastChild.remove();
  children.forEach((child, place) => {
    const old = shown.childNodes[place];
    if (!old) {
      shown.append(child);
    } else if (old instanceof Element && old.nodeName === child.nodeName) {
      for (const name of old.getAttributeNames()) {
        if (!child.hasAttribute(name)) old.removeAttribute(name);
      }
      for (const { name, value } of child.attributes) {
        if (old.getAttribute(name) !== value) old.setAttribute(name, value);
      }
      match(old, child);
    } else if (!old.isEqualNode(child)) {
      old.replaceWith(child);
    }
  });
}

/** Gives a `select` or a `datalist` its options. What was chosen stays so. */
export function offer(list, values) {
  const chosen = list.value;
  show(
    list,
    values.map((value) => element("option", { value }, value)),
  );
  if (values.includes(chosen) && list.value !== chosen) list.value = chosen;
}
