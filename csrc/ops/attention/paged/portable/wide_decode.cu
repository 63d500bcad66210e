// Decodes with tiles of many rows, as latent attention's many heads make.
#include "decode.h"

namespace attention::paged::portable {

ATTENTION_DECODE_KERNEL(wide_decode, Tiling<true>)

}  // namespace attention::paged::portable
