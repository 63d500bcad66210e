// The file and line of a call in this library, from addr2line, which comes with the linker.
#pragma once

#include <dlfcn.h>
#include <execinfo.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

namespace {

constexpr int kMostFrames = 32;

bool is_users(const char* line) {
  return !strstr(line, "/include/jitops/") && !strstr(line, "/jitops/cuda/headers/") &&
         !strstr(line, "/include/c++/") && strncmp(line, "/usr/include/", 13);
}

// Of the calls that lead to it, the innermost one that is not in a header of jitops or of the system.
void find_source_line(const void* return_address, char* text, size_t room) {
  Dl_info library = {}, other = {};
  dladdr(return_address, &library);
  char offsets[kMostFrames + 1][24];
  const char* command[4 + kMostFrames + 2] = {"addr2line", "--inlines", "-e", library.dli_fname};
  int count = 0;
  const auto ask_about = [&](const void* address) {
    snprintf(offsets[count], sizeof *offsets, "%#tx",
             static_cast<const char*>(address) - 1 - static_cast<const char*>(library.dli_fbase));
    command[4 + count] = offsets[count], ++count;
  };
  ask_about(return_address);
  void* frames[kMostFrames];
  const int depth = backtrace(frames, kMostFrames);
  int caller = 0;
  while (caller < depth && frames[caller++] != return_address) {
  }
  for (; caller < depth; ++caller)
    if (dladdr(frames[caller], &other) && other.dli_fbase == library.dli_fbase) ask_about(frames[caller]);
  snprintf(text, room, "offset %s of the library", offsets[0]);

  int ends[2];
  if (pipe2(ends, O_CLOEXEC)) return;
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  pid_t child;
  const int failed =
      posix_spawnp(&child, command[0], &actions, nullptr, const_cast<char**>(command), environ);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);

  FILE* answer = fdopen(ends[0], "r");
  bool is_found = false;
  for (char line[4096]; answer && fgets(line, sizeof line, answer);) {
    if (is_found || line[0] == '?') continue;
    is_found = is_users(line);
    char* end = strstr(line, " (discriminator ");
    snprintf(text, room, "%.*s", int(end ? end - line : strcspn(line, "\n")), line);
  }
  if (answer) fclose(answer);
  if (!failed) waitpid(child, nullptr, 0);
}

}  // namespace
