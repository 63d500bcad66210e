// RMSNorm of the rows that forward.cu does not take. They are a file apart so that both compile at once.
#include "norm_device.h"

namespace {

template <int Piece, bool Add>
JITOPS_DEVICE void held(const NormParams& p) {
  rmsnorm::held<rows::Pieces<held_in_pieces(Piece, Add), Piece>, Add>(p);
}

}  // namespace

JITOPS_ROW_KERNEL(norm_1_unaligned, NormParams, held<1, false>)
JITOPS_ROW_KERNEL(norm_2_unaligned, NormParams, held<2, false>)
JITOPS_ROW_KERNEL(norm_short_unaligned, NormParams,
                  rmsnorm::held<rows::Pieces<kHeldOfShortRows, 2, true>, false>)
JITOPS_ROW_KERNEL(add_norm_1_unaligned, NormParams, held<1, true>)
JITOPS_ROW_KERNEL(add_norm_2_unaligned, NormParams, held<2, true>)
JITOPS_ROW_KERNEL(norm_strided, NormParams, rmsnorm::streamed<1>)
