// Preloaded into compilers and linkers, to note each file that they read or look for in vain. A depfile has
// only what was found, and no compiler reports a __has_include that failed. jitops/build/tracing.py reads the
// notes, and sets the variables named here.
//
// It calls the kernel itself and uses only glibc's oldest symbols, since a compiler may bring its own glibc.
#undef _FILE_OFFSET_BITS
#undef _FORTIFY_SOURCE
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

// Here glibc's struct stat is the kernel's.
#if defined(__GLIBC__) && (defined(__x86_64__) || defined(__aarch64__))

// A note is its kind, the file's ctime, mtime and inode, its path, and a NUL.
enum { PROGRAM = 'x', WRITTEN = 'w', TOO_LARGE = 'l' };
enum { HEADER = 'h', NO_HEADER = 'H', OTHER_FILE = 'f', NO_OTHER_FILE = 'F' };

static int notes = -1;
static const char* unit;
static long largest_header;
static int is_preprocessor;  // as a process is once it has opened the unit

static void note(char kind, const char* path, const struct stat* status) {
  static const struct stat none;
  if (!status) status = &none;
  char text[PATH_MAX + 128];
  int length = snprintf(text, sizeof text, "%c %ld%09ld %ld%09ld %lu %s", kind, status->st_ctim.tv_sec,
                        status->st_ctim.tv_nsec, status->st_mtim.tv_sec, status->st_mtim.tv_nsec,
                        status->st_ino, path);
  if (length >= (int)sizeof text || write(notes, text, length + 1) == length + 1) return;
  if (errno == EBADF) return;  // a wrapper has closed all its files, and its children open their own
  fputs("jitops: cannot note what the compiler reads: No space left on device\n", stderr);
  _exit(1);
}

static int is_noted(int directory, const char* path) {
  return notes >= 0 && path && *path && (directory == AT_FDCWD || *path == '/');
}

static void note_failure(const char* path) {
  int error = errno;
  if (error == ENOENT || error == ENOTDIR) note(is_preprocessor ? NO_HEADER : NO_OTHER_FILE, path, NULL);
  errno = error;
}

// Returns whether the program may have the file.
static int note_opened(const char* path, int descriptor, int writes) {
  struct stat status;
  if (descriptor < 0) return note_failure(path), 0;
  if (writes || syscall(SYS_fstat, descriptor, &status)) return note(WRITTEN, path, NULL), 1;
  if (!strcmp(path, unit)) is_preprocessor = 1;
  if (is_preprocessor && status.st_size > largest_header) return note(TOO_LARGE, path, NULL), 0;
  if (is_preprocessor || S_ISREG(status.st_mode)) note(is_preprocessor ? HEADER : OTHER_FILE, path, &status);
  return 1;
}

static int open_at(int directory, const char* path, int flags, int mode) {
  int descriptor = syscall(SYS_openat, directory, path, flags, mode);
  if (!is_noted(directory, path) || note_opened(path, descriptor, (flags & O_ACCMODE) != O_RDONLY))
    return descriptor;
  if (descriptor >= 0) close(descriptor), errno = EFBIG;
  return -1;
}

static int stat_at(int directory, const char* path, struct stat* status, int flags) {
  int result = syscall(SYS_newfstatat, directory, path, status, flags);
  if (is_preprocessor && is_noted(directory, path) && !(flags & AT_SYMLINK_NOFOLLOW))
    result ? note_failure(path) : note(HEADER, path, status);
  return result;
}

// The mode is read even where none was passed. The kernel then ignores it.
#define MODE_AFTER(last)           \
  ({                               \
    va_list rest;                  \
    va_start(rest, last);          \
    int mode_ = va_arg(rest, int); \
    va_end(rest);                  \
    mode_;                         \
  })

static int traced_open(const char* path, int flags, ...) {
  return open_at(AT_FDCWD, path, flags, MODE_AFTER(flags));
}
static int traced_openat(int directory, const char* path, int flags, ...) {
  return open_at(directory, path, flags, MODE_AFTER(flags));
}
static int traced_stat(const char* path, struct stat* status) { return stat_at(AT_FDCWD, path, status, 0); }
// What stat is in programs that were built for glibc before 2.33.
static int traced_xstat(int version, const char* path, struct stat* status) {
  return traced_stat(path, status);
}

// Unlike every other compiler, NVRTC takes UTF-8's byte order mark for a token, and only it opens the
// headers.
static void skip_byte_order_mark(FILE* file) {
  char start[3];
  if (!is_preprocessor || !getenv("JITOPS_TRACE_HIDE_MARKS")) return;
  if (fread(start, 1, 3, file) != 3 || memcmp(start, "\xef\xbb\xbf", 3)) rewind(file);
}

FILE* _IO_fopen(const char* path, const char* mode);
static FILE* traced_fopen(const char* path, const char* mode) {
  FILE* file = _IO_fopen(path, mode);
  int writes = *mode != 'r' || strchr(mode, '+');
  if (!is_noted(AT_FDCWD, path)) return file;
  if (note_opened(path, file ? fileno(file) : -1, writes)) {
    if (!writes) skip_byte_order_mark(file);
    return file;
  }
  if (file) fclose(file), errno = EFBIG;
  return NULL;
}

// Under an assembler name, which does not clash with the headers' declarations.
#define REPLACE(symbol, function)                                \
  extern __typeof__(function) replaced_##symbol __asm__(#symbol) \
      __attribute__((alias(#function), visibility("default")))

REPLACE(open, traced_open);
REPLACE(open64, traced_open);
REPLACE(__open_2, traced_open);
REPLACE(__open64_2, traced_open);
REPLACE(openat, traced_openat);
REPLACE(openat64, traced_openat);
REPLACE(fopen, traced_fopen);
REPLACE(fopen64, traced_fopen);
REPLACE(stat, traced_stat);
REPLACE(stat64, traced_stat);
REPLACE(__xstat, traced_xstat);
REPLACE(__xstat64, traced_xstat);
REPLACE(fstatat, stat_at);
REPLACE(fstatat64, stat_at);

__attribute__((constructor)) static void start(void) {
  const char *path = getenv("JITOPS_TRACE"), *skipped = getenv("JITOPS_TRACE_SKIP"),
             *largest = getenv("JITOPS_TRACE_LARGEST");
  char program[PATH_MAX + 2] = {0};
  unit = getenv("JITOPS_TRACE_UNIT");
  if (!path || !skipped || !largest || !unit || readlink("/proc/self/exe", program, PATH_MAX) <= 0) return;
  for (; *largest; ++largest) largest_header = largest_header * 10 + (*largest - '0');
  // The list is like "/ccache/distcc/".
  char* end = program + strlen(program);
  *end = '/';
  if (strstr(skipped, memrchr(program, '/', end - program))) return;
  *end = 0;

  int low = open_at(AT_FDCWD, path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
  if (low < 0) return;
  // Above the numbers that scripts redirect.
  for (int least = 256; notes < 0 && least; least /= 2)
    notes = syscall(SYS_fcntl, low, F_DUPFD_CLOEXEC, least);
  close(low);
  note(PROGRAM, program, NULL);
}

#endif
