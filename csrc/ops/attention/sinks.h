// A sink is one more score in each softmax of a head. It is neither scaled nor capped, and has no value.
#pragma once

#include "params.h"

#if defined(JITOPS_CODE_OBJECT)
#include <jitops/convert.h>

#include "exponents.h"
#else
#include <jitops/op.h>
#endif

namespace attention {

#if defined(JITOPS_CODE_OBJECT)

// -inf for none, which weighs nothing.
JITOPS_DEVICE float sink_of(const Sinks& sinks, int head) {
  if (!sinks.data) return -kInfinity;
  const int64_t index = head * sinks.stride;
  if (sinks.dtype.bits == 32) return static_cast<const float*>(sinks.data)[index];
  const uint16_t bits = static_cast<const uint16_t*>(sinks.data)[index];
  return sinks.dtype.code == jitops::DType::kBfloat ? jitops::to_float(jitops::bfloat16{bits})
                                                    : jitops::to_float(jitops::float16{bits});
}

// A natural logarithm, whose error is small beside 1 but not beside itself.
JITOPS_DEVICE float approximate_log(float x) {
#if defined(JITOPS_CUDA)
  return __logf(x);
#else
  return logf(x);
#endif
}

struct RowEnd {
  float factor;  // for the row's weighted sum of values
  float lse;     // of the keys and the sink
};

// `sum` is that of the keys' weights, on any scale, and 0 if the row saw no key. It has no branch.
JITOPS_DEVICE RowEnd end_row(float sum, float lse_of_keys, float sink) {
  const float lead = sink == -kInfinity ? sink : sink - lse_of_keys;
  const float lesser = jitops::approximate_exp(-fabsf(lead));  // of the two weights, if the greater is 1
  const float factor = (lead > 0 ? lesser : 1) * jitops::approximate_reciprocal(sum * (1 + lesser));
  const float lse = (lead > 0 ? sink : lse_of_keys) + approximate_log(1 + lesser);
  return {sum == 0 ? 0 : factor, sum == 0 ? sink : lse};
}

// What one row adds to its sink's gradient. `delta` is the row's sum of out * grad_out.
JITOPS_DEVICE float grad_sink_of_row(float sink, float lse, float delta) {
  if (lse == -kInfinity) return 0;
  return sink >= lse ? -delta : -delta * jitops::approximate_exp(sink - lse);
}

// A term of that sum. Beside a sink, a row that sees no key has an LSE like any other, but its grad_out may
// still hold NaN.
JITOPS_DEVICE float delta_term(float out, float grad_out) { return out * (out == 0 ? 0 : grad_out); }

#else

inline Sinks checked_sinks(const char* name, jitops::Optional<jitops::Tensor> tensor, int64_t heads) {
  if (!tensor) return {};
  const jitops::Shape expected{&heads, 1};
  JITOPS_CHECK(tensor->shape() == expected, name, " has shape ", tensor->shape(), ", but must have ",
               expected);
  JITOPS_CHECK_TYPE(tensor->is<float>() || tensor->is<jitops::bfloat16>() || tensor->is<jitops::float16>(),
                    name, " must be bfloat16, float16 or float32, not ", tensor->dtype());
  return {tensor->raw_data(), tensor->stride(0), tensor->dtype()};
}

#endif

}  // namespace attention
