// The activation functions, for host and device code in activation and quant.
#pragma once

// As ACTIVATIONS in jitops/families/activation/kinds.py.
enum Activation { kNoActivation, kSilu, kGelu, kGeluTanh };
