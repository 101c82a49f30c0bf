// Number formatting, which matches the HTML report, and parsing of localized number input.

const MAX_SIGNIFICANT_DIGITS = 17;

/** The decimal separator of the browser's locale. */
export const LOCALE_DECIMAL_SEPARATOR = (0.5).toLocaleString().includes(",") ? "," : ".";

export const computeSum = (values) => values.reduce((sum, value) => sum + value, 0);

/** Format `value` with `precision` significant digits. A longer integer part, as in a timestamp, is not rounded. */
export function formatNumber(value, precision = 7) {
  const magnitude = Math.abs(value);
  if (magnitude >= 1e15) return value.toPrecision(precision);
  const integerDigitCount = String(Math.trunc(magnitude)).length;
  const rounded = Number(value.toPrecision(Math.max(precision, integerDigitCount)));
  return magnitude >= 1e4 ? rounded.toLocaleString("en-US", { maximumFractionDigits: 12 }) : String(rounded);
}

/** Return the lowest precision, from `minPrecision`, at which distinct `values` format differently. */
export function findDistinctPrecision(values, minPrecision) {
  const formatted = new Set(values.map((value) => formatNumber(value, minPrecision)));
  const areDistinct = formatted.size === new Set(values).size;
  if (areDistinct || minPrecision === MAX_SIGNIFICANT_DIGITS) return minPrecision;
  return findDistinctPrecision(values, minPrecision + 1);
}

/** Format `fraction` as a percentage, without rounding to 0% or 100%. */
export function formatPercent(fraction) {
  if (fraction > 0 && fraction < 0.0005) return "<0.1%";
  // The tolerance allows for rounding error in a sum of fractions.
  if (fraction >= 0.9995 && fraction < 1 - 1e-9) return ">99.9%";
  return `${Number((100 * fraction).toFixed(1))}%`;
}

/** Parse `text` with the given `decimalSeparator`. Return NaN if it is not a number in that format. */
function parseNumber(text, decimalSeparator) {
  const groupSeparator = `[${decimalSeparator === "." ? "," : "."} ']`;
  // Digits are grouped in threes or, in the Indian system, in twos before the last three.
  const groupedDigits = `[1-9]\\d{0,2}(?<separator>${groupSeparator})(?:(?:\\d{3}\\k<separator>)*|(?:\\d{2}\\k<separator>)+)\\d{3}`;
  const pattern = new RegExp(`^[+-]?(?:${groupedDigits}|\\d*)(?:[${decimalSeparator}]\\d*)?(?:e[+-]?\\d+)?$`, "i");
  if (!pattern.test(text)) return NaN;
  return Number(text.replace(new RegExp(groupSeparator, "g"), "").replace(decimalSeparator, "."));
}

/**
 * Return every number that `rawText` can represent: none, one, or two for ambiguous input such as
 * "1,295". The value in the browser's locale comes first.
 */
export function parseNumberCandidates(rawText) {
  const text = rawText
    .replace(/[０-９＋－．，]/g, (fullWidth) => fullWidth.normalize("NFKC"))
    .replace(/\p{Cf}/gu, "")
    .replace(/[−\p{Pd}]\s*/gu, "-")
    .replace(/’/g, "'")
    .replace(/\s+/g, " ")
    .trim();
  const values = [LOCALE_DECIMAL_SEPARATOR, ".", ","].map((separator) => parseNumber(text, separator));
  return text ? [...new Set(values.filter(Number.isFinite))] : [];
}
