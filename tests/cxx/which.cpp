// Says which variant of which module was called. The quick one declines some calls.
#include <jitops/op.h>

#include <string_view>

using namespace jitops;

#define TEXT(macro) TEXT_OF(macro)
#define TEXT_OF(value) #value

// The Adler-32 sum of its macros.
int64_t which(Tensor x, Tensor y, Optional<Tensor> bias, int mode, double cap, std::string_view how) {
  JITOPS_DECLINE_UNLESS(!QUICK || x.size(0) != 3, "three rows are too odd");
  JITOPS_CHECK(mode != 7, "no mode is numbered ", mode);
  int64_t low = 1, high = 0;
  for (char letter : std::string_view(TEXT(QUICK) TEXT(DTYPE) TEXT(WIDTH) TEXT(MODE))) high += low += letter;
  return high % 65521 << 16 | low % 65521;
}
JITOPS_EXPORT(which);

void misuse(Tensor x, Optional<Tensor> y, int count) { x.data<float>(), y->numel(), workspace(count); }
JITOPS_EXPORT(misuse, "x", "y", "count");
