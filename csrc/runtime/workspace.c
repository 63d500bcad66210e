// jitops::workspace: the caller's memory where it has an allocator, else the runtime's own.
#include <stdlib.h>
#include <string.h>

#include "library.h"

struct Block {
  void* memory;
  Block* next;
};

static int take_own(Call* call, size_t bytes, void** memory) {
  const Driver* driver = call->library->device.driver;
  Block* block = malloc(sizeof *block);
  int failed = !block || (call->on_host ? posix_memalign(memory, JITOPS_WORKSPACE_ALIGNMENT, bytes)
                                        : driver->allocate(bytes, memory));
  if (failed) {
    const char* reason = block && !call->on_host ? driver->explain(failed) : "out of memory";
    free(block);
    return call_fails(&call->abi, JITOPS_MEMORY_ERROR, "no workspace of %zu bytes: %s", bytes, reason);
  }
  // A NaN in nearly every float type, so that tests on the host catch a kernel that reads before it writes.
  if (call->on_host) memset(*memory, 0xff, bytes);
  *block = (Block){*memory, call->blocks};
  call->blocks = block;
  return JITOPS_OK;
}

int take_workspace(JitopsCall* abi, uint64_t bytes, void** memory) {
  Call* call = (Call*)abi;
  *memory = NULL;
  if (!bytes) return JITOPS_OK;
  int status = call->caller->workspace(call, bytes, memory);
  return status || *memory ? status : take_own(call, bytes, memory);
}

void release_own_workspace(Call* call) {
  while (call->blocks) {
    Block* block = call->blocks;
    call->blocks = block->next;
    if (call->on_host)
      free(block->memory);
    else
      call->library->device.driver->release(block->memory);
    free(block);
  }
}
