// Builds elements. Strings only ever become text nodes, so a caption cannot become markup.

export const $ = (selector) => document.querySelector(selector);

const present = (children) => children.flat(Infinity).filter(Boolean);

/** `element("p.hint", {title: "…"}, "text", child)`. Empty children are left out. */
export function element(name, properties = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = Object.assign(document.createElement(tag), properties);
  node.classList.add(...classes);
  node.append(...present(children));
  return node;
}

export const fill = (node, ...children) => node.replaceChildren(...present(children));

export const thousands = (count) => count.toLocaleString("en");

export const pairs = (count) => `${thousands(count)} ${count === 1 ? "pair" : "pairs"}`;

export const rounded = (value) => (Number.isInteger(value) ? String(value) : String(Number(value.toPrecision(3))));

export const reason = ({ series, label }) => element(`span.key.${series}`, {}, label);

let toastTimer;

export function toast(message, { failed = false } = {}) {
  Object.assign($("#toast"), { textContent: message, hidden: false, className: failed ? "failed" : "" });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => ($("#toast").hidden = true), failed ? 10000 : 3000);
}
