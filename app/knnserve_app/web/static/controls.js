// The input control for each feature type.

import { createHtml } from "./dom.js";
import { LOCALE_DECIMAL_SEPARATOR, parseNumberCandidates } from "./numbers.js";
import { createTextControl } from "./text.js";

const LONG_CATEGORY_LENGTH = 10;
const TEXT_INPUT_ATTRIBUTES = { type: "text", spellcheck: "false", autocapitalize: "off" };

/**
 * @typedef {object} Control
 * @property {HTMLElement} input
 * @property {() => *} getValue Return the value to send, or null for an empty field.
 * @property {(value: *) => void} setValue
 * @property {(value: *) => boolean} canAccept Return whether a value entered for another model is valid here.
 * @property {() => string} getHint Return the help text displayed under the input.
 * @property {() => string} getParseError Return the reason that the text cannot be parsed, or "".
 */

function createNumberControl({ observed_text: rangeTexts, limits, nullable }) {
  const input = createHtml("input", TEXT_INPUT_ATTRIBUTES);
  // The decimal keypad on mobile devices has no minus sign.
  if (limits[0] >= 0) input.inputMode = "decimal";
  if (nullable) input.placeholder = "empty";
  let prefilledText = "";

  /** Return the input's possible values: one if it is valid, two if it is ambiguous, otherwise none. */
  function parseInput() {
    const text = input.value.trim();
    // Text that the page itself formatted is parsed identically in every locale.
    if (text && [prefilledText, ...rangeTexts].includes(text)) return [Number(text.replaceAll(",", ""))];
    const candidates = parseNumberCandidates(text);
    // A decimal-point locale matches the page's format, so "16,200" is unambiguous. The limits must
    // not select a candidate, because that would turn a typing error into a valid value.
    return LOCALE_DECIMAL_SEPARATOR === "." ? candidates.slice(0, 1) : candidates;
  }

  return {
    input,
    getValue() {
      const values = parseInput();
      // Invalid or ambiguous text is sent unchanged, so that the server reports it with any other errors.
      return values.length === 1 ? values[0] : input.value.trim() || null;
    },
    setValue(value) {
      input.value = value ?? "";
      prefilledText = typeof value === "number" ? input.value : "";
    },
    canAccept: (value) => value === null || typeof value === "number",
    getHint() {
      const values = parseInput();
      const rangeText = rangeTexts.join(" to ");
      const wasDisambiguated = parseNumberCandidates(input.value).length > 1 && values.length === 1;
      if (!wasDisambiguated || String(values[0]) === input.value.trim()) return rangeText;
      return `Parsed as ${values[0]}; training range ${rangeText}`;
    },
    getParseError() {
      const text = input.value.trim();
      const values = parseInput();
      if (values.length === 2) {
        const [decimalValue, integerValue] = values.sort((a, b) => Math.abs(a) - Math.abs(b));
        const decimalText = decimalValue.toFixed(4).replace(".", ",");
        return `"${text}" has an ambiguous decimal or thousands separator. Type ${decimalText} or ${integerValue}.`;
      }
      return text && !values.length ? `"${text}" is not a number. Type a value such as ${rangeTexts[1]}, with no unit.` : "";
    },
  };
}

function createCategoryControl({ categories, nullable }) {
  const values = nullable ? [...categories, null] : categories;
  const input = createHtml("select", {}, values.map((value) => createHtml("option", {}, String(value ?? "(empty)"))));
  const getValue = () => values[input.selectedIndex] ?? null;
  const countText = categories.length === 1 ? "1 category" : `${categories.length} categories`;
  return {
    input,
    getValue,
    setValue: (value) => (input.selectedIndex = values.indexOf(value)),
    canAccept: (value) => values.includes(value),
    // A collapsed <select> truncates long text, so the hint repeats it.
    getHint: () => (String(getValue()).length > LONG_CATEGORY_LENGTH ? `${getValue()}; ${countText}` : countText),
    getParseError: () => "",
  };
}

/** Create a text input, because <input type="date"> drops seconds and time zones, and hides invalid text. */
function createDateControl({ span }) {
  const input = createHtml("input", { ...TEXT_INPUT_ATTRIBUTES, placeholder: "empty" });
  return {
    input,
    getValue: () => input.value.trim() || null,
    setValue: (value) => (input.value = value ?? ""),
    canAccept: (value) => value === null || typeof value === "string",
    getHint: () => `YYYY-MM-DD, ${span[0].slice(0, 10)} or later`,
    getParseError: () => "",
  };
}

/** Create an input into which a JSON array, or an array as Python or NumPy prints it, can be pasted. */
function createVectorControl({ dimensions, nullable }) {
  const input = createHtml("input", TEXT_INPUT_ATTRIBUTES);
  if (nullable) input.placeholder = "empty";
  // Selecting the text lets a pasted vector replace the previous one.
  input.addEventListener("focus", () => input.select());
  const splitInput = () => input.value.split(/[\s,;[\]]+/).filter(Boolean);
  const isNumber = (token) => Number.isFinite(Number(token));
  return {
    input,
    // An invalid element is sent as text, so that the server reports it with any other errors.
    getValue: () => (input.value.trim() ? splitInput().map((token) => (isNumber(token) ? Number(token) : token)) : null),
    setValue: (value) => (input.value = value ? `[${value.join(", ")}]` : ""),
    canAccept: (value) => value === null || (Array.isArray(value) && value.length === dimensions),
    getHint() {
      const count = splitInput().length;
      return `Paste ${dimensions} numbers` + (count && count !== dimensions ? ` (found ${count})` : "");
    },
    getParseError: () => (splitInput().includes("...") ? 'NumPy truncated this array with "...". Paste the output of tolist().' : ""),
  };
}

const CONTROL_FACTORIES = {
  number: createNumberControl,
  category: createCategoryControl,
  date: createDateControl,
  text: createTextControl,
  vector: createVectorControl,
};

/** @returns {Control} The control for the type of `feature`. */
export const createControl = (feature) => CONTROL_FACTORIES[feature.type](feature);
