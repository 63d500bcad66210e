// Decodes with tiles of a few rows.
#include "decode.h"

namespace attention::paged::portable {

ATTENTION_DECODE_KERNEL(decode, Tiling<false>)

}  // namespace attention::paged::portable
