"""Soft-decision decoding of interleaver blocks, at the symbol level.

A demodulation error corrupts all bits of one symbol together, which per-bit likelihoods cannot
express. A block is therefore decoded as one codeword over the alphabet of symbols, by information
set decoding: any four independent words determine the block, so each such set is combined from its
most likely values, and the resulting block is scored on all its symbols.
"""

import math
from dataclasses import dataclass
from functools import cache
from itertools import combinations

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.dsp.jit import kernel, subkernel
from chirpmark.lora.coding import build_symbol_table, get_generator_masks

# Candidate values per symbol, by codeword length. Longer codes have more information sets.
_LIST_SIZES = {5: 8, 6: 6, 7: 4, 8: 3}
# Reduced-rate symbols are 4 bins apart, so that they tolerate a one-bin error at this cost in nats.
_ADJACENT_BIN_COST = 7.0


@dataclass(frozen=True)
class DecodedBlocks:
    """The most likely content of consecutive blocks.

    Attributes
    ----------
    nibbles : uint8 ndarray, shape (block * width,)
    symbols : int32 ndarray, shape (block * codeword_bits,)
        The corrected symbols.
    evidence : float
        Log-likelihood ratio in nats against noise alone, less the information in the nibbles.
    """

    nibbles: Array
    symbols: Array
    evidence: float


def decode_blocks(metrics: Array, width: int, codeword_bits: int) -> DecodedBlocks:
    """Decode the complete blocks in `metrics`.

    Parameters
    ----------
    metrics : float32 ndarray, shape (symbol, 2^sf)
        Log-likelihood ratio of each cyclic shift against noise alone, in nats.
    width : int
        Bits per symbol: sf, or sf - 2 at the reduced rate.
    codeword_bits : int
        Symbols per block, 5 to 8.
    """
    count = len(metrics) // codeword_bits
    table = build_symbol_table(metrics.shape[1].bit_length() - 1, width)
    nibbles, symbols = np.zeros(count * width, np.uint8), np.empty(count * codeword_bits, np.int32)
    information_sets = _build_information_sets(codeword_bits)
    total = _decode_blocks(
        metrics, table, *information_sets, _LIST_SIZES[codeword_bits], nibbles, symbols
    )
    return DecodedBlocks(nibbles, symbols, total - 4 * len(nibbles) * math.log(2))


@cache
def _build_information_sets(codeword_bits: int) -> tuple[Array, Array]:
    """Return each set's word indices (set, 4), and which of them sum to each word (set, word)."""
    masks = get_generator_masks(codeword_bits)
    members, selectors = [], []
    for indices in combinations(range(codeword_bits), 4):
        span = [0]
        for index in indices:
            span += [mask ^ masks[index] for mask in span]
        if len(set(span)) == 16:
            members.append(indices)
            selectors.append([span.index(mask) for mask in masks])
    return np.array(members), np.array(selectors)


@kernel
def _decode_blocks(
    metrics: Array,
    table: Array,
    members: Array,
    selectors: Array,
    list_size: int,
    nibbles: Array,
    symbols: Array,
) -> float:
    length, word_count = selectors.shape[1], table.shape[1]
    block_count = len(symbols) // length
    costs = np.empty((length, word_count), np.float32)
    candidates = np.empty((length, list_size), np.int64)
    words = np.zeros(length, np.int64)
    total = 0.0
    for block in range(block_count):
        for index in range(length):
            row = metrics[block * length + index]
            total += _rank_words(row, table[index], costs[index], candidates[index])
        # The hard decisions alone give a bound that prunes most of the full search.
        bound = 1e30
        for depth in range(1, list_size + 1, list_size - 1):
            for choice in range(len(members)):
                if bound == 0:
                    break
                bound = _search_information_set(
                    costs, candidates, members[choice], selectors[choice], depth, bound, words
                )
        total -= bound
        width = len(nibbles) // block_count
        for index in range(length):
            symbols[block * length + index] = table[index, words[index]]
        for index in range(4):
            for bit in range(width):
                nibbles[block * width + bit] |= (words[index] >> bit & 1) << index
    return total


@subkernel
def _rank_words(metrics: Array, shifts: Array, costs: Array, candidates: Array) -> float:
    """Fill in each word's cost and the cheapest words, in order. Return the largest metric."""
    mask, last = len(metrics) - 1, len(candidates) - 1
    is_reduced_rate = len(shifts) < len(metrics)
    threshold = -1e30
    for word in range(len(shifts)):
        shift = shifts[word]
        metric = metrics[shift]
        if is_reduced_rate:
            adjacent = max(metrics[(shift - 1) & mask], metrics[(shift + 1) & mask])
            metric = max(metric, adjacent - np.float32(_ADJACENT_BIN_COST))
        costs[word] = metric
        if word <= last or metric > threshold:
            rank = min(word, last)
            while rank > 0 and costs[candidates[rank - 1]] < metric:
                candidates[rank] = candidates[rank - 1]
                rank -= 1
            candidates[rank] = word
            threshold = costs[candidates[min(word, last)]]
    largest = costs[candidates[0]]
    for word in range(len(shifts)):
        costs[word] = largest - costs[word]
    return float(largest)


@subkernel
def _search_information_set(
    costs: Array,
    candidates: Array,
    members: Array,
    selectors: Array,
    depth: int,
    bound: float,
    words: Array,
) -> float:
    """Write any block that costs less than `bound` to `words`, and return the new bound."""
    i, j, k, m = members[0], members[1], members[2], members[3]
    for a in candidates[i, :depth]:
        for b in candidates[j, :depth]:
            if costs[i, a] + costs[j, b] >= bound:
                break
            for c in candidates[k, :depth]:
                for d in candidates[m, :depth]:
                    if costs[i, a] + costs[j, b] + costs[k, c] + costs[m, d] >= bound:
                        break
                    cost = 0.0
                    for index in range(len(words)):
                        cost += costs[index, _sum_words(selectors[index], a, b, c, d)]
                    if cost < bound:
                        bound = cost
                        for index in range(len(words)):
                            words[index] = _sum_words(selectors[index], a, b, c, d)
    return bound


@subkernel
def _sum_words(selector: int, a: int, b: int, c: int, d: int) -> int:
    return (
        a * (selector & 1) ^ b * (selector >> 1 & 1) ^ c * (selector >> 2 & 1) ^ d * (selector >> 3)
    )
