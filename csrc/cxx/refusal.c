// Why no row of a table serves a call, in the words of jitops/loader/table.py.
#include <string.h>

#include "request.h"

enum { MOST_LISTED = 8 };

static void say_word(Request* request, Word word) {
  if (word.sort == INTEGER) return say(request, "%lld", (long long)word.value);
  if (word.sort == REAL) return say(request, "%.15g", ((JitopsValue){.integer = word.value}).real);
  if (word.sort == TERM) return say(request, "%s", request->function->terms[word.value].text);
  if (word.sort == OTHER_TEXT) {
    const JitopsSpan* text = (const JitopsSpan*)(intptr_t)word.value;
    return say(request, "%.*s", text->size < 200 ? (int)text->size : 200, (const char*)text->data);
  }
  for (const Term* name = dtype_names; name->text; ++name)
    if (name->word.value == word.value) return say(request, "%s", name->text);
  say(request, "DLPack's type %d of %d bits", (int)(word.value & 255), (int)(word.value >> 8 & 255));
}

static const Test* macro_of(const Variant* variant, int fact) {
  const Test* macro = variant->macros;
  while (macro->term && macro->fact != fact) ++macro;
  return macro->term ? macro : NULL;
}

static int fits_before(const Request* request, const Variant* variant, int fact) {
  for (const Test* macro = variant->macros; macro->term; ++macro)
    if (macro->fact < fact && !fits(request, macro)) return 0;
  return 1;
}

// Marks the terms that variants have for a fact, and counts them. It is 0 too if the call fits one of them.
static int offers_in_vain(const Request* request, int fact, int after_the_others, char* is_offered) {
  const Function* function = request->function;
  int count = 0;
  memset(is_offered, 0, function->term_count);
  for (const Row* row = function->rows; row != function->rows + function->row_count; ++row) {
    for (int i = 0; applies(request, row) && i < row->variant_count; ++i) {
      const Test* macro = macro_of(&row->variants[i], fact);
      if (!macro || (after_the_others && !fits_before(request, &row->variants[i], fact))) continue;
      if (fits(request, macro)) return 0;
      count += !is_offered[macro->term - function->terms];
      is_offered[macro->term - function->terms] = 1;
    }
  }
  return count;
}

static void say_demand(Request* request, const Fact* fact, const char* is_offered, int count) {
  const Function* function = request->function;
  say(request, "%s", function->parameters[fact->argument]);
  if (fact->form == SIZE_OF) say(request, ".shape[%d]", fact->dim);
  say(request, " must be %s", fact->round_up ? "at most " : "");
  for (int i = 0, listed = 0; i < function->term_count; ++i) {
    if (!is_offered[i]) continue;
    int is_last = ++listed == count;
    if (fact->round_up) {
      if (is_last) say(request, "%s", function->terms[i].text);
    } else if (listed == MOST_LISTED && !is_last) {
      return say(request, " or one of %d others", count - listed + 1);
    } else {
      say(request, "%s%s", listed == 1 ? "" : is_last ? " or " : ", ", function->terms[i].text);
    }
  }
}

// Blames the first argument that no variant takes, or else none that takes those before it.
static int blame(Request* request) {
  const Function* function = request->function;
  char* is_offered = take_for_call(request, function->term_count);
  if (!is_offered) return JITOPS_MEMORY_ERROR;
  for (int after_the_others = 0; after_the_others < 2; ++after_the_others) {
    for (int i = 0; i < function->fact_count; ++i) {
      const Fact* fact = &function->facts[i];
      int is_condition = fact->form != DTYPE_OF && fact->form != SIZE_OF && fact->form != VALUE_OF;
      int count = is_condition ? 0 : offers_in_vain(request, i, after_the_others, is_offered);
      if (!count) continue;
      say_demand(request, fact, is_offered, count);
      say(request, ", not "), say_word(request, request->facts[i]), say(request, ": ");
      return fact->form == DTYPE_OF && !after_the_others ? JITOPS_TYPE_ERROR : JITOPS_VALUE_ERROR;
    }
  }
  return JITOPS_VALUE_ERROR;
}

static int refuse_arch(Request* request) {
  const Function* function = request->function;
  say(request, "lib%s.so has no %s for %s, only for", library_name, function->name,
      request->place->arch_name);
  for (int arch = 0, listed = 0; exported_archs[arch]; ++arch) {
    int has_it = 0;
    for (int i = 0; i < function->row_count; ++i) has_it |= function->rows[i].arch == arch;
    if (has_it) say(request, "%s %s", listed++ ? "," : "", exported_archs[arch]);
  }
  say(request, ": export it with --arch %s", request->place->arch_name);
  return JITOPS_CXX_NOT_BUILT;
}

int refuse(Request* request) {
  const Function* function = request->function;
  const Row* last = NULL;
  int has_arch = 0;
  for (const Row* row = function->rows; row != function->rows + function->row_count; ++row) {
    has_arch |= row->arch == request->place->arch;
    if (applies(request, row)) last = row;
  }
  if (!has_arch) return refuse_arch(request);
  if (!last) {
    say(request, "%s has no kernels for these arguments on this device", request->module);
    return JITOPS_VALUE_ERROR;
  }
  int status = blame(request);
  const Variant* variant = &last->variants[last->variant_count - 1];
  say(request, "%s does not support ", variant->part->module);
  for (int i = 0, listed = 0; i < function->fact_count; ++i) {
    if (!macro_of(variant, i)) continue;
    say(request, "%s%s=", listed++ ? "," : "", function->facts[i].name);
    say_word(request, request->facts[i]);
  }
  return status;
}
