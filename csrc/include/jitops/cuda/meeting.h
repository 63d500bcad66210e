// How some of a wave's lanes meet on the cpu archs. Those that have exited are not awaited.
#pragma once

#include <jitops/detail/simt.h>

namespace jitops::simt {

struct Offer {
  uint64_t lanes;  // those that must come, or 0 for whichever reach the same line
  uint32_t word;
  int source;
  // What the meeting leaves.
  uint32_t received;
  uint64_t nonzero;  // the lanes whose word is not 0
};

inline uint64_t bit(int lane) { return uint64_t(1) << lane; }

template <class = void>
void conclude(Wave& wave, uint64_t members) {
  uint64_t nonzero = 0;
  for (uint64_t rest = members; rest; rest &= rest - 1)
    if (wave.offers[__builtin_ctzll(rest)]->word) nonzero |= rest & -rest;
  for (uint64_t rest = members; rest; rest &= rest - 1) {
    Offer& offer = *wave.offers[__builtin_ctzll(rest)];
    // CUDA leaves an absent lane's word undefined. AMD's hardware gives 0.
    offer.received = members & bit(offer.source) ? wave.offers[offer.source]->word : 0;
    offer.nonzero = nonzero;
  }
  wave.waiting &= ~members, ++wave.news.generation;
}

// The waiting lanes that have made the same request.
template <class = void>
uint64_t alike(const Wave& wave, const Offer& mine) {
  uint64_t found = 0;
  for (uint64_t rest = wave.waiting; rest; rest &= rest - 1) {
    const Offer& other = *wave.offers[__builtin_ctzll(rest)];
    if (other.lanes == mine.lanes && (mine.lanes || other.word == mine.word)) found |= rest & -rest;
  }
  return found;
}

template <class = void>
__attribute__((noinline)) Offer meet(uint64_t lanes, uint32_t word, int source) {
  Wave& wave = *running.wave;
  const uint64_t self = bit(running.lane);
  if (!(lanes & self))
    fail("a thread called a warp's *_sync function with a mask that leaves that thread out");
  Offer mine{lanes, word, source, 0, 0};
  wave.offers[running.lane] = &mine, wave.waiting |= self;
  while (wave.waiting & self) {
    const uint64_t members = lanes & wave.alive;
    if (!(members & ~wave.waiting) && alike(wave, mine) == members)
      conclude(wave, members);
    else
      running.suspend(&wave.news);
  }
  return mine;
}

// The lanes that reach this line of the source while each has one turn.
template <class = void>
uint64_t lanes_at(int line) {
  Wave& wave = *running.wave;
  const uint64_t self = bit(running.lane);
  Offer mine{0, uint32_t(line), 0, 0, 0};
  wave.offers[running.lane] = &mine, wave.waiting |= self;
  running.suspend(nullptr);
  if (wave.waiting & self) conclude(wave, alike(wave, mine));
  return mine.nonzero;
}

}  // namespace jitops::simt
