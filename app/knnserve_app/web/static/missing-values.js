// The notice that states how the model treated each empty field.

import { createHtml, renderChips, renderName } from "./dom.js";
import { formatNumber } from "./numbers.js";

/** The description of each `missing_treatment` in the model summary. */
const DESCRIPTIONS = {
  imputed: "Missing values imputed: ",
  category: "Empty is a category of its own in: ",
  unknown: "Empty is treated as an unknown category in: ",
};

function renderFeature({ name, fill_value: fillValue }) {
  return fillValue === undefined ? name : createHtml("span", {}, renderName(name), ` = ${formatNumber(fillValue)}`);
}

/** Render the notice for the features in `names`, a response's `imputed`. */
export function renderMissingValues(model, names) {
  const features = model.features.filter(({ name }) => names.includes(name));
  const paragraphs = Object.entries(DESCRIPTIONS).map(([treatment, description]) => {
    const matches = features.filter((feature) => (feature.missing_treatment ?? "imputed") === treatment);
    return matches.length > 0 && createHtml("p", {}, description, renderChips(matches.map(renderFeature)));
  });
  return createHtml("div", { id: "imputed", class: "notice info" }, paragraphs);
}
