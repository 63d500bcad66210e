// Choosing and launching AITER's objects. AITER_OBJECTS comes from
// jitops/families/attention/aiter/catalogue.py.
#pragma once

#include <jitops/launch.h>

#include "arguments.h"
#include "coverage.h"
#include "pieces.h"

namespace attention::aiter {

enum { kFull, kTopLeft, kBottomRight };

struct Object {
  const char *name, *symbol;
  bool for_mi308;
  int head, mask;
  bool packed;
  int tile, threads;
  bool heads_first;
};

inline constexpr Object kObjects[] = {AITER_OBJECTS};
inline constexpr int kObjectCount = sizeof kObjects / sizeof *kObjects;

// AITER goes by the PCI device id. That attribute's number differs between versions of ROCm 7, whose other
// attributes there are small counts. ROCm 6 has none, so the number of compute units decides.
inline bool ask_if_mi308() {
  JitopsCall* call = jitops::detail::current_call();
  for (int attribute = 10020, id = 0; attribute >= 10019; --attribute)
    if (call->host->device_attribute(call, attribute, &id) == JITOPS_OK && id > 0x7000)
      return id == 0x74a2 || id == 0x74a8 || id == 0x74b6 || id == 0x74bc;
  return call->multiprocessors == 80 || call->multiprocessors == 64;
}

inline bool is_mi308() {
  static int8_t answers[JITOPS_MAX_DEVICES];  // 0 until asked
  int8_t answer = __atomic_load_n(&answers[jitops::device()], __ATOMIC_RELAXED);
  if (!answer)
    __atomic_store_n(&answers[jitops::device()], answer = ask_if_mi308() ? 1 : -1, __ATOMIC_RELAXED);
  return answer > 0;
}

// What both directions ask of a call. `planned` is the side that packed sequences are cut along.
inline void decline_unless_covered(const Problem& p, const Extras& extras, const Sequences& planned) {
  decline_unless_plain(p, extras);
  JITOPS_DECLINE_UNLESS(!extras.sinks.data, "AITER's assembly takes no sink_ptr");
  bool has_head = false;
  for (const Object& object : kObjects) has_head |= object.head == p.head_qk;
  JITOPS_DECLINE_UNLESS(has_head && p.head_v == kHeadV, "AITER's assembly has no heads of these sizes");
  JITOPS_DECLINE_UNLESS(p.left == kUnbounded && (is_causal(p) || p.right == kUnbounded),
                        "AITER's assembly takes no window_size");
  JITOPS_DECLINE_UNLESS(p.queries.starts || (!p.queries.offsets && !p.keys.offsets),
                        "AITER's assembly takes no lengths in a batch");
  JITOPS_DECLINE_UNLESS(
      most_pieces(p, planned) < kLargestGrid && p.queries.rows / kSmallestTile < kLargestGrid,
      "AITER's assembly cannot take so many tiles");
  decline_unless_addressable(p, "q", p.q, p.queries, p.heads, p.head_qk);
  decline_unless_addressable(p, "k", p.k, p.keys, p.key_heads, p.head_qk);
  decline_unless_addressable(p, "v", p.v, p.keys, p.key_heads, p.head_v);
  decline_unless_addressable(p, "a contiguous q", dense_rows<Element>(p, p.queries, p.heads, p.head_qk),
                             p.queries, p.heads, p.head_qk);
}

inline const Object& object_for(const Problem& p, int mask) {
  const Object* found = nullptr;
  for (const Object& object : kObjects)
    if (object.head == p.head_qk && object.mask == mask && object.packed == bool(p.queries.starts) &&
        (object.for_mi308 ? is_mi308() : !found))
      found = &object;
  JITOPS_CHECK(found, "AITER's assembly does not cover this call");
  return *found;
}

template <class Arguments>
void launch(const Object& object, jitops::Extent grid, Arguments arguments) {
  static void* handles[JITOPS_MAX_DEVICES][kObjectCount];
  JitopsCall* call = jitops::detail::current_call();
  void* handle =
      jitops::detail::find_once(handles[call->device][&object - kObjects], object.name, object.symbol);
  const JitopsLaunch described = jitops::detail::to_abi({grid, object.threads});
  jitops::detail::raise_unless_ok(
      call->host->launch_packed(call, handle, &described, &arguments, sizeof arguments));
}

// Writes a plan of one side's pieces into the `capacity` words at `words`, and points the arguments at it.
template <class Arguments>
int plan_pieces(const Problem& p, const Sequences& side, const Object& object, void* words, int64_t capacity,
                Arguments& arguments) {
  static jitops::Kernel<Problem, Plan, int, bool> write_plan("glue", "plan");
  const Plan plan{static_cast<int32_t*>(words), int(tile_count(side, p.batch, object.tile))};
  JITOPS_CHECK(plan.size() <= capacity, "scratch has room for ", capacity, " offsets, not ", plan.size());
  write_plan({1, kGlueThreads}, p, plan, object.tile, object.mask != kFull);
  arguments.query_offsets = plan.query_offsets(), arguments.key_offsets = plan.key_offsets();
  arguments.query_starts = plan.query_starts(), arguments.key_starts = plan.key_starts();
  return plan.slots;
}

template <class Type>
void set_strides(const Problem& p, Rows<Type> rows, int heads, int width, Word& batch, Word& row,
                 Word& head) {
  row = (rows.row_stride ? rows.row_stride : least_row_stride(p, rows, heads, width)) * sizeof(Type);
  batch = rows.batch_stride * sizeof(Type), head = rows.head_stride * sizeof(Type);
}

// What both directions' arguments have.
template <class Arguments>
Arguments arguments_for(const Problem& p) {
  Arguments a{};
  a.q = p.q.data, a.k = p.k.data, a.v = p.v.data;
  set_strides(p, p.q, p.heads, p.head_qk, a.q_batch, a.q_row, a.q_head);
  set_strides(p, p.k, p.key_heads, p.head_qk, a.k_batch, a.k_row, a.k_head);
  set_strides(p, p.v, p.key_heads, p.head_v, a.v_batch, a.v_row, a.v_head);
  a.queries = p.queries.rows, a.keys = p.keys.rows;
  a.heads = p.heads, a.group = p.heads / p.key_heads;
  a.head_qk = p.head_qk, a.head_v = p.head_v;
  a.scale = p.scale;
  return a;
}

constexpr int64_t blocks_for(int rows, int tile, bool pairs_tiles) {
  const int64_t tiles = (rows + tile - 1) / tile;
  return pairs_tiles ? (tiles + 1) / 2 : tiles;
}

}  // namespace attention::aiter
