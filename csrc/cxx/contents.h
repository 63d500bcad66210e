// What an exported library holds. jitops/cxx/contents.py writes the data, with the tables of Python's ops.
#pragma once

#include "../runtime/library.h"
#include "interface.h"

typedef struct {
  const char* name;
  void* address;
} Symbol;

// One variant of a module for one arch.
typedef struct {
  const char* module;
  int runtime_major;      // of the toolkit that built it
  const Symbol* symbols;  // up to one without a name
  Library* libraries[JITOPS_MAX_DEVICES];
} Part;

// A fact's value or a macro's, in a form that is quick to compare.
typedef struct {
  enum { INTEGER, REAL, DTYPE, TERM, OTHER_TEXT } sort;
  int64_t value;  // the number, a double's or a dtype's bits, the term's index, or a JitopsSpan's address
} Word;

// A value that a table names.
typedef struct {
  const char* text;
  Word word;
} Term;

// The classes of jitops/loader/table.py. Arguments are known by their positions.
typedef struct {
  const char* name;
  enum { DTYPE_OF, SIZE_OF, VALUE_OF, GIVEN, EQUALS, LONGER } form;
  int argument, than, dim, round_up;
  int64_t value, times, least;
  uint64_t tensors, numbers;  // a bit for each argument
  const int* names;           // indices of terms
  int name_count;
} Fact;

// That a fact has a term's value. Lists of them end with a null term.
typedef struct {
  int fact;
  const Term* term;
} Test;

typedef struct {
  const Test* macros;
  Part* part;
  const JitopsExport* export;  // found at the first call
} Variant;

// A row of a table, with its module's variants for one arch.
typedef struct {
  int arch;  // an index into exported_archs
  const Test* when;
  uint64_t same;  // a bit for each fact
  Variant* variants;
  int variant_count;
} Row;

enum { MAX_FACTS = 64 };

// Its first arguments may only choose the variant. The export takes the others.
typedef struct {
  const char* name;
  const char* export;
  const char* kinds;  // the result's, then each argument's
  const char* const* parameters;
  int count, choosing_count;
  uint64_t tensors;  // a bit for each argument that is a tensor, or a list of them
  const Fact* facts;
  const Term* terms;  // in the order in which a message lists them
  const Row* rows;
  int fact_count, term_count, row_count;
} Function;

extern const char library_name[];
extern const char* const exported_archs[];  // up to a null
extern const Term dtype_names[];            // up to one without a text

// call.c
int call_function(const Function* function, const JitopsCxxContext* context, const JitopsValue* arguments,
                  JitopsCxxAnswer* answer);
