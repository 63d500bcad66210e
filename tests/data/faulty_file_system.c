// Preloaded, this makes flock and rename fail as they do on network file systems.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

static int is_fault(const char* name) { return !strcmp(getenv("FAULT"), name); }

int flock(int descriptor, int operation) {
  errno = is_fault("ENOLCK") ? ENOLCK : ENOSYS;
  return -1;
}

int rename(const char* from, const char* to) {
  static int failures;
  int (*real)(const char*, const char*) = dlsym(RTLD_NEXT, "rename");
  int done_anyway = is_fault("ESTALE after renaming");
  if (!strstr(from, "/private/") || !(done_anyway || is_fault("ESTALE")) || failures++) return real(from, to);
  if (done_anyway) real(from, to);
  errno = ESTALE;
  return -1;
}
