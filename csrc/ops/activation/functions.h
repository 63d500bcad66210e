// Each activation is x times a weight from 0 to 1.
#pragma once

#include <jitops/gpu.h>
#include "kinds.h"

// 0.5 (1 + tanh(u)) is sigmoid(2u), which loses nothing to cancellation. 2u is x (kLinear + kCubic x²).
inline constexpr float kGeluLinear = 1.59576912f, kGeluCubic = 0.07135482f;

template <int Kind>
JITOPS_DEVICE float weight_of(float x) {
  if (Kind == kGelu) return 0.5f * (1 + erff(x * 0.70710678f));
  const float argument = Kind == kSilu ? x : x * (kGeluLinear + kGeluCubic * x * x);
  return jitops::approximate_reciprocal(1 + jitops::approximate_exp(-argument));
}

template <int Kind>
JITOPS_DEVICE float activate(float x) {
  return x * weight_of<Kind>(x);
}

JITOPS_DEVICE float activate(int kind, float x) {
  return kind == kSilu ? activate<kSilu>(x) : kind == kGelu ? activate<kGelu>(x) : activate<kGeluTanh>(x);
}

// The derivative of activate, from weight_of(x).
template <int Kind>
JITOPS_DEVICE float slope_of(float x, float weight) {
  if (Kind == kGelu) return weight + x * 0.39894228f * jitops::approximate_exp(-0.5f * x * x);
  // It is 0 wherever x is large, so the products below cannot overflow.
  const float spread = weight * (1 - weight) * x;
  return weight + (Kind == kSilu ? spread : spread * kGeluLinear + spread * x * x * (3 * kGeluCubic));
}
