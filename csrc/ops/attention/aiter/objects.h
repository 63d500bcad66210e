// Choosing and launching AITER's objects. AITER_OBJECTS comes from
// jitops/families/attention/aiter/catalogue.py, and jitops/families/attention/aiter/assembly.py lets only the
// calls come here that they get right.
#pragma once

#include <jitops/launch.h>

#include "arguments.h"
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

inline const Object& object_for(const Problem& p, int mask) {
  const Object* found = nullptr;
  for (const Object& object : kObjects)
    if (object.head == p.head_qk && object.mask == mask && object.packed == bool(p.queries.starts) &&
        (object.for_mi308 ? is_mi308() : !found))
      found = &object;
  JITOPS_CHECK(found && p.head_v == kHeadV && p.aligned, "AITER's assembly does not cover this call");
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
  // The objects bound a head by its rows times their stride, less its offset along the axes with no larger
  // stride. So even a single row needs a stride, and one that spans those axes.
  const int64_t strides[] = {rows.head_stride, rows.batch_stride}, sizes[] = {heads, p.batch};
  const int smaller = strides[1] < strides[0];
  int64_t single = width;
  for (int i = 0; i < 2; ++i)
    if (const int axis = i ^ smaller; strides[axis] <= single) single += (sizes[axis] - 1) * strides[axis];
  row = (rows.row_stride ? rows.row_stride : single) * sizeof(Type);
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
