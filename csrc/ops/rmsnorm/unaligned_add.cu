// As unaligned.cu, with a residual.
#include "norm_device.h"

JITOPS_ROW_KERNEL(add_norm_1_unaligned, NormParams, rmsnorm::held_pieces<1, true>)
JITOPS_ROW_KERNEL(add_norm_2_unaligned, NormParams, rmsnorm::held_pieces<2, true>)
