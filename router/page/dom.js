// Builds elements and words. Strings always become text nodes: nothing on this page parses HTML.

export const byId = (id) => document.getElementById(id);

/** `el("div.card.wide", ...children)`. Children that are null or false are left out. */
export function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  node.append(...children.flat().filter((child) => child !== null && child !== false));
  return node;
}

export function titled(title, node) {
  node.title = title;
  return node;
}

/** A bar of `[class, amount]` parts, out of `total`. */
export function bar(total, ...parts) {
  return el("span.bar", parts.map(([kind, amount]) => {
    const part = el(`span.${kind}`);
    part.style.width = `${total ? (100 * amount) / total : 0}%`;
    return part;
  }));
}

/** Replaces a panel's content only if it differs, so that selected text stays selected. */
export function show(id, ...children) {
  const panel = byId(id);
  const next = panel.cloneNode();
  next.append(...children.flat());
  if (!next.isEqualNode(panel)) panel.replaceChildren(...next.childNodes);
}

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const count = (n) => (n < 9999.5 ? Math.round(n).toLocaleString("en") : compact.format(n));
export const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;
export const percent = (share) => `${Math.round(100 * share)}%`;
export const clock = (time) => new Date(1000 * time).toLocaleTimeString("en-GB");

export function duration(seconds) {
  return seconds < 0.9995 ? `${Math.round(1000 * seconds)} ms` : `${+seconds.toFixed(1)} s`;
}
