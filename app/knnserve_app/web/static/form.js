// The prediction form: one field for each feature, and its validation messages.

import { formatSentence } from "./api-client.js";
import { createControl } from "./controls.js";
import { createHtml, getById, renderName } from "./dom.js";
import { formatVector, isSameValue } from "./vectors.js";

const MAX_FIELDS_WITHOUT_SEARCH = 24;

// This is a Map because a feature may be named "__proto__" or "constructor".
let fields = new Map();

function createField(feature, featureIndex) {
  const control = createControl(feature);
  const id = `feature-${featureIndex}`;
  control.input.id = id;
  control.input.setAttribute("aria-describedby", `${id}-message ${id}-hint`);
  const label = createHtml("label", { for: id }, renderName(feature.name));
  const hint = createHtml("p", { id: `${id}-hint`, class: "hint" });
  const message = createHtml("p", { id: `${id}-message`, class: "message" });
  const container = createHtml("div", { class: "field" }, label, control.input, hint, message);

  /** Show `text` with the `status` "error" or "reset". Empty text clears the status. */
  function setMessage(status, text) {
    message.textContent = text;
    container.dataset.status = text && status;
    control.input.setAttribute("aria-invalid", container.dataset.status === "error");
  }
  function handleChange() {
    hint.textContent = control.getHint() + (feature.nullable ? ", or empty" : "");
    setMessage("", "");
  }
  function setValue(value) {
    control.setValue(value);
    handleChange();
  }
  control.input.addEventListener("input", handleChange);
  setValue(feature.typical);
  return { ...control, setValue, setMessage, feature, container };
}

/**
 * Create a field for each of `features`, and preserve the current values that are still valid.
 * @returns {{resetNames: string[], removedNames: string[]}} The features that were reset to their
 *   defaults, and those that the form no longer has.
 */
export function buildFields(features) {
  const previousFields = fields;
  const resetNames = [];
  fields = new Map(features.map((feature, featureIndex) => [feature.name, createField(feature, featureIndex)]));
  if (previousFields.size) {
    for (const [name, field] of fields) {
      const previous = previousFields.get(name);
      if (previous && field.canAccept(previous.getValue())) {
        field.setValue(previous.getValue());
      } else {
        const value = previous?.getValue();
        const previousText = Array.isArray(value) ? formatVector(value) : (value ?? "empty");
        field.setMessage("reset", previous ? `Reset. It was ${previousText}.` : "New feature, set to its default.");
        resetNames.push(name);
      }
    }
  }
  getById("fields").replaceChildren(...Array.from(fields.values(), ({ container }) => container));
  getById("fields").classList.toggle("scrollable", features.length > MAX_FIELDS_WITHOUT_SEARCH);
  getById("filter").hidden = features.length <= MAX_FIELDS_WITHOUT_SEARCH;
  filterFields("");
  return { resetNames, removedNames: [...previousFields.keys()].filter((name) => !fields.has(name)) };
}

export const getSample = () => Object.fromEntries(Array.from(fields, ([name, field]) => [name, field.getValue()]));

export function setSample(sample) {
  for (const [name, field] of fields) field.setValue(sample[name]);
}

export function restoreDefaults() {
  for (const field of fields.values()) field.setValue(field.feature.typical);
}

/** Hide the fields whose names do not contain `searchText`, ignoring case. */
export function filterFields(searchText) {
  getById("filter").value = searchText;
  for (const [name, { container }] of fields) container.hidden = !name.toLowerCase().includes(searchText.toLowerCase());
}

/** Reword a validation error for the form, where JSON's null is an empty field. */
function formatValidationError({ type, msg }, field) {
  if (type === "all_null") return "Every field is empty. Enter at least one value.";
  if (field?.getValue() === null) return "This field cannot be empty, because it had no missing values in training.";
  return field?.getParseError() || formatSentence(msg.replace(", or null,", ", or an empty field,"));
}

/**
 * Show each of `errors` next to its field, unless the field was edited after `sample` was sent.
 * Errors that belong to no field are shown under the form.
 */
export function showErrors(errors, sample) {
  const getFieldName = ({ loc }) => (loc[0] === "body" && fields.has(loc[1]) ? loc[1] : null);
  const joinMessages = (name) =>
    errors
      .filter((error) => getFieldName(error) === name)
      .map((error) => formatValidationError(error, fields.get(name)))
      .join(" ");
  for (const [name, field] of fields) field.setMessage("error", isSameValue(field.getValue(), sample[name]) ? joinMessages(name) : "");
  getById("form-error").textContent = joinMessages(null);
  const firstInvalidInput = getById("fields").querySelector('[aria-invalid="true"]');
  if (firstInvalidInput) {
    filterFields("");
    firstInvalidInput.focus();
  }
}
