// The file and line of an instruction of this library, from addr2line, which comes with the linker.
#pragma once

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

namespace {

// Of the inlined calls that lead to it, the innermost one that is not in a header of jitops or of the system.
void find_source_line(const void* instruction, char* text, size_t room) {
  Dl_info library = {};
  dladdr(instruction, &library);
  char offset[24];
  snprintf(offset, sizeof offset, "%#tx",
           static_cast<const char*>(instruction) - static_cast<const char*>(library.dli_fbase));
  snprintf(text, room, "offset %s of the library", offset);

  int ends[2];
  if (pipe2(ends, O_CLOEXEC)) return;
  const char* command[] = {"addr2line", "--inlines", "-e", library.dli_fname, offset, nullptr};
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
    is_found = !strstr(line, "/include/jitops/") && strncmp(line, "/usr/include/", 13);
    char* end = strstr(line, " (discriminator ");
    snprintf(text, room, "%.*s", int(end ? end - line : strcspn(line, "\n")), line);
  }
  if (answer) fclose(answer);
  if (!failed) waitpid(child, nullptr, 0);
}

}  // namespace
