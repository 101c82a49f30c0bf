// Text features: their input control, their excerpts and their highlighted tokens.

import { createHtml, renderCaption, renderName } from "./dom.js";

const MAX_EXCERPT_LENGTH = 200;
/** A token is highlighted if its contribution is at least this fraction of the largest one. */
const MIN_VISIBLE_STRENGTH = 0.05;

/** @returns {import("./controls.js").Control} */
export function createTextControl({ nullable }) {
  const input = createHtml("textarea", { rows: 3, dir: "auto" });
  if (nullable) input.placeholder = "empty";
  input.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) input.form.requestSubmit();
  });
  return {
    input,
    getValue: () => (input.value.trim() ? input.value : null),
    setValue: (value) => (input.value = value ?? ""),
    canAccept: (value) => value === null || typeof value === "string",
    getHint: () => "Any text",
    getParseError: () => "",
  };
}

/** Render a string. A long one is truncated, and its tooltip has the whole text. */
export function renderExcerpt(value) {
  const characters = [...String(value)];
  if (characters.length <= MAX_EXCERPT_LENGTH) return renderName(value);
  const excerpt = renderName(`${characters.slice(0, MAX_EXCERPT_LENGTH).join("")}…`);
  excerpt.title = value;
  return excerpt;
}

/** Render `text` with its `tokens`, which are in order, highlighted in proportion to their contributions. */
function renderHighlightedText(text, tokens, formatContribution) {
  const maxMagnitude = tokens.reduce((max, { contribution }) => Math.max(max, Math.abs(contribution)), 0) || 1;
  const paragraph = createHtml("p", { class: "tokens", dir: "auto" });
  let offset = 0;
  for (const { token, contribution } of tokens) {
    const start = text.indexOf(token, offset);
    const strength = Math.abs(contribution) / maxMagnitude;
    const signClass = contribution < 0 ? "opposing" : "supporting";
    const attributes = { class: strength < MIN_VISIBLE_STRENGTH ? "neutral" : signClass, title: formatContribution(contribution) };
    const mark = createHtml("mark", attributes, token);
    // The content security policy forbids a style attribute, but allows this.
    mark.style.setProperty("--strength", strength);
    paragraph.append(text.slice(offset, start), mark);
    offset = start + token.length;
  }
  paragraph.append(text.slice(offset));
  return paragraph;
}

/** Render the `token_contributions` of an /explain response for `sample`, or nothing if it has no text. */
export function renderTokenContributions(sample, tokensByFeature, formatContribution) {
  const entries = Object.entries(tokensByFeature ?? {}).filter(([, tokens]) => tokens.length);
  if (!entries.length) return null;
  return createHtml(
    "div",
    { id: "token-contributions" },
    entries.flatMap(([name, tokens]) => [
      createHtml("h3", {}, "Token contributions in ", renderName(name)),
      renderHighlightedText(sample[name], tokens, formatContribution),
    ]),
    renderCaption("Blue tokens raise the result, and orange, underlined ones lower it. Hover over a token for its value."),
  );
}
