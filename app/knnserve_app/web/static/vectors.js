// Formatting and comparison of feature values that may be vectors.

const DISPLAYED_ELEMENT_COUNT = 2;

/** Abbreviate `vector` to its first elements, as in "[0.123, -0.045, …]". */
export function formatVector(vector) {
  const texts = vector.slice(0, DISPLAYED_ELEMENT_COUNT).map((element) => Number(Number(element).toPrecision(3)));
  return `[${texts.join(", ")}${vector.length > texts.length ? ", …" : ""}]`;
}

export const isSameValue = (first, second) => JSON.stringify(first) === JSON.stringify(second);
