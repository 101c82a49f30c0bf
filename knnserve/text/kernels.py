"""The kernels that extract, count and weight n-grams.

An n-gram is identified by a 64-bit hash of its code points, so no string is created for it. The
hash tables use linear probing, have a power of two as their size, and mark an empty slot with 0.
`code_points` is the output of `join_texts`. Each text is processed alone, in a fixed order of
summation, so results do not depend on the batch.
"""

import numpy as np
from numpy.typing import NDArray

from knnserve.jit import compile_allocating_subroutine, compile_inline, compile_kernel
from knnserve.text.tokenization import SEPARATOR, WORD_CHARACTER, build_character_classes
from knnserve.utils.arrays import Float32Array, FloatArray, IntArray

CodePoints = NDArray[np.uint32]

WORD_NGRAM_RANGE = 1, 2
CHARACTER_NGRAM_RANGE = 3, 5
#: The columns of the table of `count_documents`. An n-gram occurrence has the first three.
HASH, START, STOP, IS_CHARACTER_NGRAM, DOCUMENT_COUNT, _LAST_DOCUMENT = range(6)
#: The column of the other hash tables that follows the key.
_VALUE = 1
#: A character starts at most two word n-grams and three character n-grams.
MAX_NGRAMS_PER_CHARACTER = 5

_CHARACTER_CLASSES = build_character_classes()
_SPACE = ord(" ")
_WORD_SEED, _CHARACTER_SEED = 0x243F6A8885A308D3, 0x13198A2E03707344
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D


@compile_inline
def _extend_hash(state: int, code_points: CodePoints, start: int, stop: int) -> int:
    for index in range(start, stop):
        state = _mix_hash(state, code_points[index])
    return state


@compile_inline
def _mix_hash(state: int, code_point: int) -> int:
    mixed = np.uint64(state ^ np.int64(code_point)) * np.uint64(_HASH_MULTIPLIER)
    return np.int64(mixed ^ (mixed >> np.uint64(32)))  # type: ignore[return-value]


@compile_inline
def _find_slot(table: IntArray, key: int) -> int:
    """Return the row of `table` whose first column is `key`, or else the empty row for it."""
    mask = len(table) - 1
    slot = key & mask
    while table[slot, HASH] != key and table[slot, HASH] != 0:
        slot = (slot + 1) & mask
    return slot


@compile_inline
def _compute_table_size(key_count: int) -> int:
    size = 2
    while size < 2 * key_count:
        size *= 2
    return size


@compile_inline
def _get_character_class(code_point: int) -> int:
    return int(_CHARACTER_CLASSES[min(code_point, len(_CHARACTER_CLASSES) - 1)])


@compile_inline
def _append_ngram(ngrams: IntArray, count: int, key: int, start: int, stop: int) -> int:
    ngrams[count, HASH], ngrams[count, START], ngrams[count, STOP] = key, start, stop
    return count + 1


@compile_inline
def _extract_word_ngrams(code_points: CodePoints, start: int, stop: int, ngrams: IntArray) -> int:
    """Write the hash and span of each token and each pair of adjacent tokens. Return the count."""
    count, previous_start, previous_hash = 0, -1, 0
    while start < stop:
        character_class, token_stop = _get_character_class(code_points[start]), start + 1
        if character_class == WORD_CHARACTER:
            while _get_character_class(code_points[token_stop]) == WORD_CHARACTER:
                token_stop += 1
        if character_class != SEPARATOR:
            token_hash = _extend_hash(_WORD_SEED, code_points, start, token_stop)
            count = _append_ngram(ngrams, count, token_hash, start, token_stop)
            if previous_start >= 0:
                prefix_hash = _mix_hash(previous_hash, _SPACE)
                pair_hash = _extend_hash(prefix_hash, code_points, start, token_stop)
                count = _append_ngram(ngrams, count, pair_hash, previous_start, token_stop)
            previous_start, previous_hash = start, token_hash
        start = token_stop
    return count


@compile_inline
def _extract_character_ngrams(
    code_points: CodePoints, start: int, stop: int, ngrams: IntArray, count: int
) -> int:
    """Append the n-grams of each space-padded word, as `char_wb` does. Return the new count."""
    min_length, max_length = CHARACTER_NGRAM_RANGE
    for first in range(start, stop - min_length + 1):
        state = _mix_hash(_CHARACTER_SEED, code_points[first])
        for last in range(first + 1, first + max_length):
            state = _mix_hash(state, code_points[last])
            if last - first + 1 >= min_length:
                count = _append_ngram(ngrams, count, state, first, last + 1)
            if code_points[last] == _SPACE:
                break
    return count


@compile_allocating_subroutine
def _find_text_offsets(code_points: CodePoints) -> tuple[IntArray, int]:
    """Return each text's start, followed by the total length, and the greatest length."""
    text_count = 0
    for code_point in code_points:
        text_count += code_point == 0
    offsets = np.zeros(text_count + 1, np.int64)
    row = max_length = 0
    for index in range(len(code_points)):
        if code_points[index] == 0:
            max_length = max(max_length, index - offsets[row])
            row += 1
            offsets[row] = index + 1
    return offsets, max_length


@compile_kernel
def count_documents(code_points: CodePoints, max_ngram_count: int) -> IntArray:
    """Return a hash table of n-grams, each with one occurrence's span and its document count.

    Once the table holds `max_ngram_count` n-grams, it counts only those.
    """
    offsets, max_length = _find_text_offsets(code_points)
    ngrams = np.empty((MAX_NGRAMS_PER_CHARACTER * max_length, 3), np.int64)
    table = np.zeros((_compute_table_size(max_ngram_count), _LAST_DOCUMENT + 1), np.int64)
    distinct_count = 0
    for row in range(len(offsets) - 1):
        start, stop = offsets[row], offsets[row + 1] - 1
        word_count = _extract_word_ngrams(code_points, start, stop, ngrams)
        for index in range(_extract_character_ngrams(code_points, start, stop, ngrams, word_count)):
            slot = _find_slot(table, ngrams[index, HASH])
            if table[slot, HASH] == 0:
                if distinct_count == max_ngram_count:
                    continue
                distinct_count += 1
                for column in (HASH, START, STOP):
                    table[slot, column] = ngrams[index, column]
                table[slot, IS_CHARACTER_NGRAM] = index >= word_count
            table[slot, DOCUMENT_COUNT] += table[slot, _LAST_DOCUMENT] != row + 1
            table[slot, _LAST_DOCUMENT] = row + 1
    return table


@compile_kernel
def build_lookup_table(code_points: CodePoints, word_count: int) -> IntArray:
    """Return a hash table from each NUL-terminated n-gram to its index. Word n-grams are first."""
    offsets, _ = _find_text_offsets(code_points)
    table = np.zeros((_compute_table_size(len(offsets)), 2), np.int64)
    for index in range(len(offsets) - 1):
        seed = _WORD_SEED if index < word_count else _CHARACTER_SEED
        key = _extend_hash(seed, code_points, offsets[index], offsets[index + 1] - 1)
        slot = _find_slot(table, key)
        table[slot, HASH], table[slot, _VALUE] = key, index
    return table


@compile_inline
def _apply_tfidf(
    indices: IntArray, weights: FloatArray, start: int, stop: int, idf: FloatArray
) -> None:
    """Convert the counts in `weights[start:stop]` to sublinear TF-IDF of unit norm."""
    squared_norm = 0.0
    for entry in range(start, stop):
        term_frequency = 1.0 + np.log(weights[entry]) if weights[entry] > 1 else 1.0
        weights[entry] = term_frequency * idf[indices[entry]]
        squared_norm += weights[entry] ** 2
    scale = 1.0 / np.sqrt(squared_norm)
    for entry in range(start, stop):
        weights[entry] *= scale


@compile_kernel
def compute_tfidf(
    code_points: CodePoints, lookup_table: IntArray, idf: FloatArray
) -> tuple[FloatArray, IntArray, IntArray, FloatArray]:
    """Return the TF-IDF matrix as CSR data, indices and row offsets, and the unknown fractions."""
    offsets, max_length = _find_text_offsets(code_points)
    ngrams = np.empty((MAX_NGRAMS_PER_CHARACTER * max_length, 3), np.int64)
    entry_buffer = np.empty((_compute_table_size(len(ngrams)), 2), np.int64)
    indices = np.empty(MAX_NGRAMS_PER_CHARACTER * len(code_points), np.int64)
    weights = np.empty(len(indices))
    row_offsets, unknown_fractions = np.zeros(len(offsets), np.int64), np.empty(len(offsets) - 1)
    entry_count = 0
    for row in range(len(offsets) - 1):
        start, stop = offsets[row], offsets[row + 1] - 1
        word_count = _extract_word_ngrams(code_points, start, stop, ngrams)
        ngram_count = _extract_character_ngrams(code_points, start, stop, ngrams, word_count)
        # This hash table maps the text's n-grams to their entries in the matrix.
        entries = entry_buffer[: _compute_table_size(ngram_count)]
        entries[:] = 0
        unknown_count = 0
        for first, last in (0, word_count), (word_count, ngram_count):
            block_start = entry_count
            for index in range(first, last):
                key = ngrams[index, HASH]
                vocabulary_slot = _find_slot(lookup_table, key)
                if lookup_table[vocabulary_slot, HASH] == 0:
                    unknown_count += 1
                    continue
                slot = _find_slot(entries, key)
                if entries[slot, HASH] == 0:
                    entries[slot, HASH], entries[slot, _VALUE] = key, entry_count
                    indices[entry_count] = lookup_table[vocabulary_slot, _VALUE]
                    weights[entry_count] = 0.0
                    entry_count += 1
                weights[entries[slot, _VALUE]] += 1.0
            _apply_tfidf(indices, weights, block_start, entry_count, idf)
        row_offsets[row + 1] = entry_count
        unknown_fractions[row] = unknown_count / max(ngram_count, 1)
    return weights[:entry_count], indices[:entry_count], row_offsets, unknown_fractions


@compile_kernel
def multiply_sparse(
    weights: FloatArray,
    indices: IntArray,
    row_offsets: IntArray,
    table: Float32Array,
    normalize: bool,
) -> FloatArray:
    """Return the product of a CSR matrix and `table`, optionally with rows of unit norm."""
    width = table.shape[1]
    product = np.zeros((len(row_offsets) - 1, width))
    for row in range(len(product)):
        sums, entry, stop = product[row], row_offsets[row], row_offsets[row + 1]
        # Reading four rows of the table at once overlaps their cache misses.
        while entry + 4 <= stop:
            w0, w1 = weights[entry], weights[entry + 1]
            w2, w3 = weights[entry + 2], weights[entry + 3]
            t0, t1 = table[indices[entry]], table[indices[entry + 1]]
            t2, t3 = table[indices[entry + 2]], table[indices[entry + 3]]
            for column in range(width):
                sums[column] += (w0 * t0[column] + w1 * t1[column]) + (
                    w2 * t2[column] + w3 * t3[column]
                )
            entry += 4
        for remaining in range(entry, stop):
            w0, t0 = weights[remaining], table[indices[remaining]]
            for column in range(width):
                sums[column] += w0 * t0[column]
        squared_norm = 0.0
        for column in range(width if normalize else 0):
            squared_norm += sums[column] ** 2
        if squared_norm > 0:
            scale = 1.0 / np.sqrt(squared_norm)
            for column in range(width):
                sums[column] *= scale
    return product
