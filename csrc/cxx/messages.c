// A failure's message, worded as csrc/python/errors.c words it.
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "request.h"

void say(Request* request, const char* format, ...) {
  char* message = request->answer->message;
  size_t used = strlen(message);
  va_list values;
  va_start(values, format);
  vsnprintf(message + used, sizeof request->answer->message - used, format, values);
  va_end(values);
}

void say_subject(Request* request, int position, int64_t item) {
  say(request, "%s.%s: ", request->module, request->function->export);
  if (position >= 0) say(request, "%s", request->function->parameters[position]);
  if (item >= 0) say(request, "[%lld]", (long long)item);
}

int explain_failure(Request* request, int status) {
  const JitopsCall* call = &request->base.abi;
  if (status == JITOPS_LAUNCH_ERROR) {
    say(request, "%s.%s on %s: %s", request->module, request->function->export, request->place->arch_name,
        call->message);
    return status;
  }
  const Viewed* tensor = argument_at(request, call->culprit.tensor);
  int position = call->culprit.position ? request->function->choosing_count + call->culprit.position - 1
                 : tensor               ? tensor->position
                                        : -1;
  say_subject(request, position, tensor ? tensor->item : -1);
  say(request, "%s%s", position < 0 ? "" : ": ", call->message);
  return status == JITOPS_DECLINED ? JITOPS_VALUE_ERROR : status;
}
