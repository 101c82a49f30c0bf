// The controls for the `same` and `where` filters of the neighbor list.

import { createHtml, renderName } from "./dom.js";
import { renderValue } from "./neighbor-table.js";

const LEADING_OPERATOR_PATTERN = /^[<>!]?=|^[<>]/;

// Maps each filtered column to its condition text, and persists between predictions. Only dates and
// metadata columns have a condition; other features are compared with the sample's value.
const activeFilters = new Map();

export const getFilteredColumns = () => [...activeFilters.keys()];

const getFeatureNames = (model, featureType) =>
  model.features.filter(({ type }) => type === featureType).map(({ name }) => name);

const isSameFilter = (model, column) => ["category", "number"].some((type) => getFeatureNames(model, type).includes(column));

/** Return the `same` and `where` query parameters of the active filters. */
export function buildFilterQuery(model) {
  const query = new URLSearchParams();
  for (const [column, condition] of activeFilters) {
    if (isSameFilter(model, column)) {
      query.append("same", column);
    } else if (condition) {
      const defaultOperator = LEADING_OPERATOR_PATTERN.test(condition) ? "" : "=";
      query.append("where", column + defaultOperator + condition);
    }
  }
  return query;
}

/** Create the column dropdown. `optionColumns` has each option's column, and null for the placeholder. */
function createColumnSelect(model) {
  const select = createHtml("select", { id: "filter-column" }, createHtml("option", {}, "select a column…"));
  const optionColumns = [null];
  const groups = {
    Categories: getFeatureNames(model, "category"),
    Dates: getFeatureNames(model, "date"),
    "Metadata columns": model.shown.filter((column) => !model.features.some(({ name }) => name === column)),
    Numbers: getFeatureNames(model, "number"),
  };
  for (const [label, columns] of Object.entries(groups)) {
    const options = columns.map((column) => createHtml("option", {}, column));
    if (options.length) select.append(createHtml("optgroup", { label }, options));
    optionColumns.push(...columns);
  }
  return { select, optionColumns };
}

/** Render the column dropdown and a tag for each active filter. `onChange` is called when the filters change. */
export function renderFilterBar(model, sample, onChange) {
  const { select, optionColumns } = createColumnSelect(model);
  const addButton = createHtml("button", { id: "add-filter" }, "Add filter");
  const filterTags = createHtml("span", { id: "conditions" });

  function createConditionInput(column) {
    const input = createHtml("input", {
      type: "text",
      value: activeFilters.get(column),
      placeholder: "value, or >=value",
      "aria-label": `Value of ${column}`,
    });
    input.addEventListener("change", () => {
      activeFilters.set(column, input.value.trim());
      onChange();
    });
    return input;
  }

  function createFilterTag(column) {
    const removeButton = createHtml("button", { class: "link", "aria-label": `Remove the filter on ${column}` }, "×");
    const value = isSameFilter(model, column) ? createHtml("b", {}, renderValue(sample[column])) : createConditionInput(column);
    const tag = createHtml("span", { class: "condition" }, createHtml("span", {}, renderName(column), ": ", value), removeButton);
    removeButton.addEventListener("click", () => {
      activeFilters.delete(column);
      tag.remove();
      select.focus();
      onChange();
    });
    return tag;
  }

  function addSelectedFilter() {
    const column = optionColumns[select.selectedIndex];
    select.selectedIndex = 0;
    select.focus();
    if (column === null || activeFilters.has(column)) return;
    activeFilters.set(column, "");
    filterTags.append(createFilterTag(column));
    filterTags.lastChild.querySelector("input")?.focus();
    onChange();
  }

  // The "change" event does not mean a choice, because each arrow key or typed letter fires it.
  addButton.addEventListener("click", addSelectedFilter);
  select.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || select.selectedIndex === 0) return;
    event.preventDefault();
    addSelectedFilter();
  });
  // A reloaded model may not have every filtered column.
  for (const column of activeFilters.keys()) if (!optionColumns.includes(column)) activeFilters.delete(column);
  filterTags.append(...getFilteredColumns().map(createFilterTag));
  const label = createHtml("label", { for: "filter-column" }, "Only rows with the same");
  return createHtml("div", { class: "filter-bar" }, label, select, addButton, filterTags);
}
