// RMSNorm of rows that are contiguous, but not whole, aligned vectors. The norm's kernels are in several
// files so that they compile at once.
#include "norm_device.h"

JITOPS_ROW_KERNEL(norm_1_unaligned, NormParams, rmsnorm::held_pieces<1, false>)
JITOPS_ROW_KERNEL(norm_2_unaligned, NormParams, rmsnorm::held_pieces<2, false>)
JITOPS_ROW_KERNEL(norm_short_unaligned, NormParams,
                  rmsnorm::held<rows::Pieces<kHeldOfShortRows, 2, true>, false>)
