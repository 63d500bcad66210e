"""The pieces that AITER's objects are given must make up the mask, each pair of query and key once."""

import itertools

import numpy as np
import pytest

import jitops
from jitops.base import paths

SOURCE = """
#include <jitops/op.h>
#include "ops/attention/aiter/pieces.h"

// Writes a piece's four numbers, then the blind queries and the seen keys.
void cut(jitops::MutTensor into, int queries, int keys, bool causal, bool top_left, bool by_keys,
         bool diagonal, int skip, int most) {
  attention::Problem p{};
  p.right = causal ? 0 : attention::kUnbounded, p.top_left = top_left;
  const auto mask = attention::aiter::Mask::of(p, queries, keys);
  const auto piece = by_keys ? mask.key_piece(diagonal, skip, most) : mask.query_piece(diagonal, skip, most);
  int32_t* next = into.data<int32_t>();
  const int numbers[] = {piece.query, piece.queries, piece.key, piece.keys, mask.blind_queries(),
                         mask.seen_keys()};
  for (int number : numbers) *next++ = number;
}
JITOPS_EXPORT(cut);
"""
defines = {"DTYPE": "bfloat16", "HEAD_QK": 128, "HEAD_V": 128}
pieces = jitops.load_inline("pieces", SOURCE, language="cpp", include_dirs=[paths.CSRC], defines=defines)


@pytest.mark.parametrize("by_keys", [False, True])
@pytest.mark.parametrize(("causal", "top_left"), [(False, False), (True, False), (True, True)])
def test_pieces_make_up_the_mask(by_keys, causal, top_left):
    numbers = np.zeros(6, np.int32)
    for queries, keys, tile in itertools.product(range(9), range(9), (1, 3, 9)):
        mask = np.tri(queries, keys, keys if not causal else 0 if top_left else keys - queries, int)
        covered = np.zeros_like(mask)
        for diagonal, skip in itertools.product((False, True), range(0, 9, tile)):
            pieces.cut(numbers, queries, keys, causal, top_left, by_keys, diagonal, skip, tile)
            query, height, key, width, blind, seen = numbers.tolist()
            if height > 0 and width > 0:
                own = np.tri(height, width, width if not diagonal else 0 if by_keys else width - height, int)
                assert own.any(0).all() and own.any(1).all()
                covered[query : query + height, key : key + width] += own
        assert (covered == mask).all()
        assert mask.any(1).tolist() == [i >= blind for i in range(queries)]
        assert mask.any(0).tolist() == [j < seen for j in range(keys)]
