// JITOPS_EXPORT. With the headers that this one includes, it is all that an op's host code needs.
#pragma once

#include <jitops/arg.h>
#include <jitops/call.h>

#include <exception>

// Makes a function callable from Python under its own name. Its parameters' names and defaults may follow:
//   JITOPS_EXPORT(scan, "out", "x", jitops::arg("mode") = "sum");
#define JITOPS_EXPORT(...) JITOPS_DETAIL_EXPORT(__VA_ARGS__, )
#define JITOPS_DETAIL_EXPORT(function, ...) JITOPS_EXPORT_AS(function, function).named({__VA_ARGS__})
// Exports a qualified name or a template's instance as `name`. It may be followed by .named({"out", "x"}).
#define JITOPS_EXPORT_AS(name, ...)                                                \
  static ::jitops::detail::Registration<&__VA_ARGS__> jitops_export_##name(#name); \
  [[maybe_unused]] static const auto& jitops_named_##name = jitops_export_##name

// Not statics of the functions below: they would be as visible, and all libraries of a process would share
// them.
inline JitopsLibrary jitops_this_library{JITOPS_ABI_VERSION, nullptr};
inline const JitopsNames* jitops_these_names;

extern "C" inline __attribute__((used, visibility("default"))) JitopsLibrary* jitops_library() {
  return &jitops_this_library;
}
extern "C" inline __attribute__((used, visibility("default"))) const JitopsNames* jitops_names() {
  return jitops_these_names;
}

namespace jitops::detail {

// std::make_index_sequence, without <utility>.
template <int... Index>
struct Indices {};
template <int Count, int... Index>
struct CountTo : CountTo<Count - 1, Count - 1, Index...> {};
template <int... Index>
struct CountTo<0, Index...> : Indices<Index...> {};

JITOPS_DETAIL_COLD inline int report_exception(JitopsCall* call) {
  const char* message = "an unknown C++ exception";
  int status = JITOPS_ERROR;
  // The exception outlives these handlers: the caller is still handling it.
  try {
    throw;
  } catch (const Failure& failure) {
    message = failure.message, status = failure.status, call->culprit = failure.culprit;
  } catch (const std::exception& exception) {
    message = exception.what();
  } catch (...) {
  }
  snprintf(call->message, sizeof call->message, "%s", message);
  return status;
}

template <class Result, class... Parameters>
struct Signature {
  static_assert(sizeof...(Parameters) <= JITOPS_MAX_ARGUMENTS,
                "an export takes at most 64 arguments: pack the others into a tensor");
  static constexpr char kinds[] = {Wire<Result>::kind, Wire<Parameters>::kind..., 0};
  static constexpr int count = sizeof...(Parameters);
  using Positions = CountTo<sizeof...(Parameters)>;

  template <auto Function, int... Index>
  static void apply(const JitopsValue* arguments, JitopsValue* result, Indices<Index...>) {
    if constexpr (Wire<Result>::kind == JITOPS_KIND_NONE)
      Function(Wire<Parameters>::read(arguments[Index], Index + 1)...);
    else
      Wire<Result>::write(Function(Wire<Parameters>::read(arguments[Index], Index + 1)...), result);
  }
};
template <class Result, class... Parameters>
Signature<Result, Parameters...> signature_of(Result (*)(Parameters...));

template <auto Function>
class Registration {
  using Described = decltype(signature_of(Function));

 public:
  explicit Registration(const char* name)
      : entry_{name, Described::kinds, invoke, jitops_library()->exports} {
    jitops_library()->exports = &entry_;
  }

  const Registration& named(Nothing) const { return *this; }

  const Registration& named(Named<Described::count> given) const {
    jitops_these_names = new JitopsNames{&entry_, given.parameters, jitops_these_names};
    return *this;
  }

 private:
  static int invoke(JitopsCall* call, const JitopsValue* arguments, JitopsValue* result) {
    current_call() = call;
    try {
      Described::template apply<Function>(arguments, result, typename Described::Positions{});
      return JITOPS_OK;
    } catch (...) {
      return report_exception(call);
    }
  }

  JitopsExport entry_;
};

}  // namespace jitops::detail
