// What the steps of a call into an exported library share. Functions that return int give a status, and
// explain a failure in the answer's message.
#pragma once

#include "contents.h"

#define COLD __attribute__((cold, noinline))

// DLPack's device types.
enum { ON_CPU = 1, ON_CUDA = 2, ON_CUDA_HOST = 3, ON_ROCM = 10, ON_ROCM_HOST = 11, ON_CUDA_MANAGED = 13 };

// A tensor as an export takes it.
typedef struct {
  JitopsTensor view;  // first, so that a view leads back here
  int position;
  int64_t item;  // its index in a list, or -1
  int64_t strides[JITOPS_CXX_MAX_DIMS];
} Viewed;

// A device that has been opened.
typedef struct {
  int is_open;
  int arch;  // an index into exported_archs, or -1
  char arch_name[16];
  int runtime_major;
  Device device;
} Place;

typedef struct Owned Owned;

typedef struct {
  Call base;  // first, so that a Call* leads back here
  const Function* function;
  const JitopsCxxContext* context;
  JitopsCxxAnswer* answer;
  const char* module;         // for messages
  const JitopsTensor* first;  // the first on a GPU, or else the first at all
  int is_mixed;               // the tensors are not all on one device
  const Place* place;
  Owned* owned;
  JitopsValue values[JITOPS_MAX_ARGUMENTS];
  Word facts[MAX_FACTS];
  Viewed tensors[JITOPS_MAX_ARGUMENTS];
} Request;

// call.c. The memory lasts until the call returns. Null after explaining.
void* take_for_call(Request* request, size_t bytes);

// tensors.c
int view_tensors(Request* request, const JitopsValue* arguments);
int check_mixed(Request* request, const Library* library);
int fill_strides(Viewed* tensor);  // 0 if it has too many dimensions
COLD const Viewed* argument_at(const Request* request, const JitopsTensor* view);

// places.c
int find_place(Request* request);
int find_library(Request* request, Part* part, Library** library);

// table.c
int read_facts(Request* request);
int applies(const Request* request, const Row* row);
int fits(const Request* request, const Test* macro);
Variant* first_fitting(const Request* request, const Row* row);

// refusal.c
COLD int refuse(Request* request);

// messages.c. Each adds to the message.
COLD __attribute__((format(printf, 2, 3))) void say(Request* request, const char* format, ...);
// Starts it with the export's name, and the argument's unless `position` is negative.
COLD void say_subject(Request* request, int position, int64_t item);
COLD int explain_failure(Request* request, int status);

static inline int kind_at(const Request* request, int position) {
  return (unsigned char)request->function->kinds[position + 1];
}

// For a set with a bit for each member: removes the first, and returns it.
static inline int take_first(uint64_t* members) {
  int first = __builtin_ctzll(*members);
  return *members &= *members - 1, first;
}
