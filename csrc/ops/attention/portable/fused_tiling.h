// How the fused backward divides its work on this arch. The host and the kernels both read it.
//
// A block holds some keys, and takes each step of queries in two turns. First its teams share out the scores,
// and put their probabilities and gradients in shared memory. Then they share out the three results, in parts
// that are as square as can be, since those read the least.
#pragma once

#include "tiling.h"

namespace attention::portable {

struct FusedShape {
  int teams, keys, step;
  int score_keys, score_queries;  // what a team scores at once
  int sum_keys, sum_queries;      // its rows of grad_k and grad_v, and of a step's grad_q
  int resident;
};

// A shape for each variant's head sizes up to ATTENTION_WIDEST_FUSED. Wider ones would leave a block so few
// keys that it spent its time adding to grad_q.
// clang-format off
#if defined(JITOPS_TILES_MMA) && JITOPS_SM >= 90 && JITOPS_SM < 120
// The fastest on an H200. The other tables have not been timed.
#define ATTENTION_WIDEST_FUSED 256
inline constexpr FusedShape kFusedShapes[] = {
    {4, 128, 64, 32, 32, 64, 32, 2},
    {8, 128, 64, 32, 32, 64, 32, 1},
    {8, 128, 64, 32, 32, 32, 32, 1},
    {8, 64,  64, 16, 32, 64, 32, 1}};
#elif JITOPS_SM == 80 || JITOPS_SM == 87
#define ATTENTION_WIDEST_FUSED 256
inline constexpr FusedShape kFusedShapes[] = {
    {4, 128, 32, 32, 32, 64, 16, 2},
    {8, 128, 32, 32, 16, 64, 32, 1},
    {8, 128, 32, 32, 16, 32, 16, 1},
    {8, 64,  32, 16, 16, 64, 32, 1}};
#elif defined(JITOPS_TILES_MMA)
#define ATTENTION_WIDEST_FUSED 192
inline constexpr FusedShape kFusedShapes[] = {
    {8, 128, 32, 32, 16, 32, 16, 1},
    {8, 64,  32, 16, 16, 32, 32, 1},
    {8, 64,  32, 16, 16, 16, 16, 1}};
#elif defined(JITOPS_TILES_MFMA)
#define ATTENTION_WIDEST_FUSED 192
inline constexpr FusedShape kFusedShapes[] = {
    {4, 128, 32, 32, 32, 64, 32, 2},
    {4, 128, 32, 32, 32, 64, 32, 1},
    {4, 128, 32, 32, 32, 32, 32, 1}};
#else
#define ATTENTION_WIDEST_FUSED 192
inline constexpr FusedShape kLoneThreads{64, 32, 32, 1, 16, 1, 1, 1};
inline constexpr FusedShape kFusedShapes[] = {kLoneThreads, kLoneThreads, kLoneThreads};
#endif
// clang-format on

#if HEAD_QK <= ATTENTION_WIDEST_FUSED

// Like the fast kernels, it takes only aligned rows, a usual scale and no extras.
struct FusedTiling {
  static constexpr bool kGeneral = false, kHoldsKeys = true;
  static constexpr FusedShape kShape = kFusedShapes[kSizeClass];
  static constexpr int kTeams = kShape.teams, kThreads = kTeams * kTeamSize, kResident = kShape.resident;
  static constexpr int kRows = kShape.keys, kStep = kShape.step, kParts = 1;
  static constexpr int kTeamRows = kShape.score_keys, kTeamQueries = kShape.score_queries;
  static constexpr int kSumKeys = kShape.sum_keys, kSumQueries = kShape.sum_queries;
  static_assert(kTotalsTile % kStep == 0, "a step must not pass the end of its sequence's scratch");

  // Shared memory has the stream's stages, any held rows, and then a step's probabilities and their scores'
  // gradients.
  static constexpr int kStageBytes = kStep * (kBytesQK + kBytesV + sizeof(RowTotals));
  static constexpr int kHeldQKAt = kStages * kStageBytes;
  static constexpr int kHeldVAt = kHeldQKAt + kRoomBytes<Element, kRows, kHeadQK>;
  static constexpr int kProbabilitiesAt = kHeldVAt + kRoomBytes<Element, kRows, kHeadV>;
  static constexpr int kGradsAt = kProbabilitiesAt + kStagedTileBytes<Element, kRows, kStep>;
  static constexpr int kSharedBytes = kGradsAt + kStagedTileBytes<Element, kRows, kStep>;
  static_assert(kSharedBytes <= kSharedKiB * 1024);
};

// Of the kernels before and after it, which hold queries.
struct QueryTiling : Block<64> {
  static constexpr bool kGeneral = false, kHoldsKeys = false;
  static constexpr int kParts = 1, kResident = 1, kSharedBytes = kRoomBytes<Element, kRows, kHeadQK>;
};

#endif

}  // namespace attention::portable
