// Element constructors. Strings become text nodes, so user data is never parsed as markup.

const LONG_NAME_LENGTH = 16;
const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

export const getById = (id) => document.getElementById(id);

/** Set `attributes` and append `children`. Falsy children other than 0 are skipped. */
function populateElement(element, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

export const createHtml = (tag, attributes = {}, ...children) =>
  populateElement(document.createElement(tag), attributes, children);

export const createSvg = (tag, attributes = {}, ...children) =>
  populateElement(document.createElementNS(SVG_NAMESPACE, tag), attributes, children);

/** Render user-supplied text untruncated, with bidirectional isolation. Long text wraps at underscores. */
export function renderName(value) {
  const text = String(value);
  if (text.length <= LONG_NAME_LENGTH) return createHtml("bdi", { class: "name" }, text);
  const segments = text.split(/(?<=_)/).flatMap((segment) => [segment, createHtml("wbr")]);
  return createHtml("bdi", { class: "name long" }, segments);
}

/** Render the first `maxCount` of `items`, which are names or elements, as chips, followed by the number omitted. */
export function renderChips(items, maxCount = 8) {
  const renderChip = (item) => createHtml("span", { class: "chip" }, item instanceof Node ? item : renderName(item));
  const chips = items.slice(0, maxCount).flatMap((item) => [renderChip(item), " "]);
  return [...chips, items.length > maxCount && `and ${items.length - maxCount} more `];
}

/** Render a horizontal bar that is filled to `fraction`, between 0 and 1. */
export function renderBar(fraction, colorClass = "") {
  const fill = createSvg("rect", { width: `${100 * fraction}%`, height: "100%" });
  return createSvg("svg", { class: `bar ${colorClass}`, "aria-hidden": true }, fill);
}

export const renderCaption = (...children) => createHtml("p", { class: "muted" }, ...children);
