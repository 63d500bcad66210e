// RMSNorm, rounded to the input's type, of rows that are whole, aligned vectors.
#include "norm_device.h"

using rmsnorm::held;

JITOPS_ROW_KERNEL(norm_held_2, NormParams, held<rows::Share<2, kWidest>, false>)
JITOPS_ROW_KERNEL(norm_held_4, NormParams, held<rows::Share<4, kWidest>, false>)
JITOPS_ROW_KERNEL(add_norm_held_2, NormParams, held<rows::Share<2, kWidest>, true>)
JITOPS_ROW_KERNEL(add_norm_held_4, NormParams, held<rows::Share<4, kWidest>, true>)
JITOPS_ROW_KERNEL(norm_streamed, NormParams, rmsnorm::streamed<kWidest>)
