// Evaluates a table of jitops/loader/table.py.
#include <string.h>

#include "request.h"

static Word integer(int64_t value) { return (Word){INTEGER, value}; }

static int are_equal(Word one, Word other) { return one.value == other.value && one.sort == other.sort; }

static Word of_dtype(JitopsDType dtype) {
  return (Word){DTYPE, dtype.code | dtype.bits << 8 | (int64_t)dtype.lanes << 16};
}

static Word of_text(const Function* function, const JitopsSpan* text) {
  for (const Term* term = function->terms; term != function->terms + function->term_count; ++term)
    if (strlen(term->text) == (size_t)text->size &&
        (!text->size || !memcmp(term->text, text->data, text->size)))
      return term->word;
  return (Word){OTHER_TEXT, (intptr_t)text};
}

static Word of_argument(const Request* request, int position) {
  static const JitopsSpan none = {"", 0};
  JitopsValue value = request->values[position];
  int kind = kind_at(request, position);
  if (kind & JITOPS_KIND_OR_NONE) {
    if (!value.given) return of_text(request->function, &none);
    value = *value.given, kind &= ~JITOPS_KIND_OR_NONE;
  }
  if (kind == JITOPS_KIND_TEXT) return of_text(request->function, value.span);
  if (kind == JITOPS_KIND_DTYPE) return of_dtype(value.dtype);
  if (kind != JITOPS_KIND_FLOAT) return integer(value.integer);
  int is_whole = value.real > -0x1p63 && value.real < 0x1p63 && value.real == (int64_t)value.real;
  return is_whole ? integer(value.real) : (Word){REAL, value.integer};
}

static int is_given(const Request* request, const Fact* fact) {
  for (uint64_t left = fact->tensors; left;)
    if (request->values[take_first(&left)].tensor) return 1;
  for (uint64_t left = fact->numbers; left;)
    if (!are_equal(of_argument(request, take_first(&left)), integer(0))) return 1;
  return 0;
}

COLD static int refuse_none(Request* request, int position) {
  say_subject(request, position, -1);
  say(request, " must be a tensor here, not None");
  return JITOPS_TYPE_ERROR;
}

COLD static int refuse_rank(Request* request, int position, int dim) {
  say_subject(request, position, -1);
  say(request, " has %d dimensions, and so no dimension %d", request->tensors[position].view.ndim, dim);
  return JITOPS_VALUE_ERROR;
}

static inline int read_size(Request* request, int position, int dim, int64_t* size) {
  if (!request->values[position].tensor) return refuse_none(request, position);
  const JitopsTensor* view = &request->tensors[position].view;
  if (dim < -view->ndim || dim >= view->ndim) return refuse_rank(request, position, dim);
  *size = view->shape[dim < 0 ? dim + view->ndim : dim];
  return JITOPS_OK;
}

static inline int read_fact(Request* request, const Fact* fact, Word* word) {
  int64_t size = 0, other = 0;
  int status = JITOPS_OK;
  switch (fact->form) {
    case DTYPE_OF:
      if (!request->values[fact->argument].tensor) return refuse_none(request, fact->argument);
      *word = of_dtype(request->tensors[fact->argument].view.dtype);
      break;
    case SIZE_OF:
      status = read_size(request, fact->argument, fact->dim, &size);
      *word = integer(size);
      break;
    case VALUE_OF:
      *word = of_argument(request, fact->argument);
      if (word->sort == INTEGER && word->value >= 0 && word->value < fact->name_count)
        *word = request->function->terms[fact->names[word->value]].word;
      break;
    case GIVEN:
      *word = integer(is_given(request, fact));
      break;
    case EQUALS:
      *word = integer(are_equal(of_argument(request, fact->argument), integer(fact->value)));
      break;
    case LONGER:
      status = read_size(request, fact->argument, fact->dim, &size);
      if (!status) status = read_size(request, fact->than, fact->dim, &other);
      *word = integer(size >= fact->least && size >= (__int128)fact->times * other);
      break;
  }
  return status;
}

int read_facts(Request* request) {
  const Function* function = request->function;
  int status = JITOPS_OK;
  for (int i = 0; i < function->fact_count && !status; ++i)
    status = read_fact(request, &function->facts[i], &request->facts[i]);
  return status;
}

int applies(const Request* request, const Row* row) {
  if (row->arch != request->place->arch) return 0;
  for (const Test* test = row->when; test->term; ++test)
    if (!are_equal(request->facts[test->fact], test->term->word)) return 0;
  for (uint64_t left = row->same; left;)
    if (!are_equal(request->facts[take_first(&left)], request->facts[__builtin_ctzll(row->same)])) return 0;
  return 1;
}

int fits(const Request* request, const Test* macro) {
  Word asked = request->facts[macro->fact], offered = macro->term->word;
  return request->function->facts[macro->fact].round_up ? offered.value >= asked.value
                                                        : are_equal(asked, offered);
}

Variant* first_fitting(const Request* request, const Row* row) {
  for (Variant* variant = row->variants; variant != row->variants + row->variant_count; ++variant) {
    const Test* macro = variant->macros;
    while (macro->term && fits(request, macro)) ++macro;
    if (!macro->term) return variant;
  }
  return NULL;
}
