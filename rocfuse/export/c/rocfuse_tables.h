/* How an exported model describes itself to rocfuse.c. Applications need only rocfuse.h. */

#ifndef ROCFUSE_TABLES_H
#define ROCFUSE_TABLES_H

#include <stdbool.h>
#include <stddef.h>

#include "rocfuse.h"

/* A digest of the headers, so that a model is never read by another version's rocfuse.c. */
#define RF_LAYOUT 0x@LAYOUT@u

#define RF_TRY(call)                           \
  do {                                         \
    const rocfuse_status tried = (call);       \
    if (tried != ROCFUSE_OK) return tried;     \
  } while (0)

#define RF_ARRAY_OF(type) struct { int count; const type *at; }

/* In place of the number of a symbol, a length or a buffer. */
#define RF_NONE (-1)

/* A number from 0 up stands for itself. E(n) is the model's expression number n. */
typedef int64_t rf_extent;
typedef RF_ARRAY_OF(int64_t) rf_list;

/* The symbols' values, and those of the expressions that have been worked out from them. */
typedef struct {
  const rocfuse_program *program;
  int64_t *symbols;
  rocfuse_tensor *states; /* Their shapes, with the caches' true lengths. */
  struct rf_memo *memos;
  uint64_t epoch;
  bool has_overflowed;
} rf_values;

typedef struct {
  const char *name;
  const char *term; /* As expressions spell it. */
  int64_t least, typical, most;
} rf_symbol;

typedef struct {
  rocfuse_type element;
  rf_list shape;
} rf_type;

typedef enum {
  RF_INPUT, RF_OUTPUT, RF_STATE, RF_CARRIED, RF_WEIGHT, RF_WORKSPACE, RF_FLAGS, RF_FAULTS
} rf_role;

/* The inputs come first, then the outputs, and then the states. */
typedef struct {
  rf_role role;
  int type;
  int reserved;   /* The type to make room for, which no cache's length changes. */
  int64_t offset; /* In the memory that all the buffers of its role share. */
} rf_buffer;

typedef struct {
  const char *name;
  const char *text; /* The shape, as messages spell it. */
  rf_list shape;    /* As far as the inputs' shapes give it. */
} rf_parameter;

/* A cache has a length, which counts its rows on `axis`. Its buffer has room for more. */
typedef struct {
  int length, axis;
  bool must_be_written; /* Whether no input gives its shape. */
} rf_state;

typedef struct {
  int symbol;
  rf_extent growth;
  int word;  /* The buffer in which the GPU keeps it. */
  int cache; /* The first buffer that has it. */
} rf_length;

typedef struct {
  const char *name;
  const uint64_t *code;
  const uint64_t *cubin; /* For exactly the model's architecture, or NULL. */
  uint32_t most_lds_bytes;
  int64_t grid;    /* The only grid that it was compiled for, or 0. */
  rf_list sizes;   /* The bytes in each of its first arguments. */
  rf_list bounded; /* 1 for each of those that may also be smaller. */
} rf_kernel;

/* Its kernel takes the buffers, the number of the step if it has steps, and the scalars. */
typedef struct {
  int kernel;
  rf_extent grid;
  uint32_t block, lds_bytes;
  rf_list buffers; /* Positions in the dispatch's list. */
  rf_list scalars;
  rf_extent flags; /* How many counters it needs. */
  bool has_steps;
  rf_extent steps;
  bool is_cooperative;
} rf_launch;

typedef struct {
  rf_list guard; /* The variant applies where none of these is negative. */
  RF_ARRAY_OF(rf_launch) launches;
} rf_variant;

/* It launches the first variant to apply, unless it lists results and they are all empty. */
typedef struct {
  rf_list results;
  RF_ARRAY_OF(rf_variant) variants;
} rf_form;

typedef struct {
  const rf_form *form;
  rf_list buffers;
} rf_dispatch;

/* A buffer in the workspace starts where the last of those beneath it ends. */
typedef struct {
  int buffer;
  rf_list beneath;
} rf_slot;

typedef struct {
  RF_ARRAY_OF(rf_dispatch) dispatches;
  RF_ARRAY_OF(rf_slot) workspace;
} rf_work;

/* Launches that run as one graph. */
typedef struct {
  const rf_work *work;
  const rf_work *fallback; /* The same without cooperative launches, or NULL. */
  rf_list symbols;
  rf_list given; /* The buffers whose addresses can change from run to run. */
  rf_list fresh; /* Those of them that no earlier stage has used. */
} rf_stage;

/* A number that was found equals scale * symbol + rest. With no symbol, it is only checked. */
typedef struct {
  int symbol;
  rf_extent scale, rest;
} rf_equation;

typedef struct {
  int buffer, axis; /* Of an input or a state. */
  rf_equation equation;
  const char *extent; /* As messages spell it. */
  rf_list needs;      /* The extent's other symbols. */
} rf_axis;
typedef RF_ARRAY_OF(rf_axis) rf_axes;

/* The number is in a buffer, is an axis of a tensor, or, if `source` is RF_PASSED, is `passed`. */
typedef struct {
  int source, axis;
  rf_extent passed;
  rf_equation equation;
  const char *what, *extent;
} rf_reading;
typedef RF_ARRAY_OF(rf_reading) rf_readings;
#define RF_PASSED (-1)

/* The slack must not be negative. */
typedef struct {
  rf_extent slack;
  rf_list symbols;
  const char *text;
} rf_condition;
typedef RF_ARRAY_OF(rf_condition) rf_conditions;

/* A buffer as it goes into or comes out of a body. It may have another shape of the same size. */
typedef struct {
  int buffer;
  rf_list shape;
} rf_port;
typedef RF_ARRAY_OF(rf_port) rf_ports;

typedef rocfuse_status rf_function(rocfuse_session *session);

typedef struct {
  rf_function *run;
  rf_readings entry;
  rf_ports operands, arguments, results;
} rf_body;

typedef struct {
  rf_extent count; /* A branch's condition, or a loop's most trips. */
  RF_ARRAY_OF(rf_body) bodies;
  rf_ports results;
  rf_readings exit;
  int carried;         /* How many of a loop's results go round. The others are stacked. */
  bool is_conditional; /* Whether the body's last result says if there is another trip. */
  rf_ports no_rows;    /* The stacked results of a loop that makes no trip. */
  const char *where;
} rf_control;

/* What a word of faults means if it is not zero. Its value goes between the two texts. */
typedef struct {
  int64_t word;
  const char *before, *after;
} rf_check;

/* Input axes that share an extent. If they are all 1, a run may repeat those inputs. */
typedef struct {
  rf_axes axes;
} rf_broadcast;

struct rocfuse_program {
  uint32_t layout;
  const char *arch;
  rf_function *run;
  int64_t (*expression)(rf_values *v, int number);
  int expression_count;
  RF_ARRAY_OF(rf_symbol) symbols;
  RF_ARRAY_OF(rf_type) types;
  RF_ARRAY_OF(rf_buffer) buffers;
  RF_ARRAY_OF(rf_kernel) kernels;
  RF_ARRAY_OF(rf_parameter) inputs, outputs, states;
  bool has_seed; /* It is then the last input. */
  rf_axes axes;  /* Those that give the symbols their values, and then those that must agree. */
  rf_conditions conditions;
  RF_ARRAY_OF(rf_broadcast) broadcasts;
  RF_ARRAY_OF(rf_list) not_all_one; /* Broadcasts that cannot all be made in one run. */
  rf_axes ways;                     /* Every way to solve for a symbol, the plainest first. */
  RF_ARRAY_OF(rf_state) state_forms;
  RF_ARRAY_OF(rf_length) lengths;
  int failed; /* The buffer that kernels set on bad data, so that no run advances the state. */
  RF_ARRAY_OF(rf_check) checks;
  int64_t fault_bytes;
  bool reads_back;
  int most_launches, most_arguments, most_reads; /* In a stage, in a launch, and after a stage. */
  int64_t weight_bytes;
  uint64_t weight_sums[2];
  char identity[65]; /* The weights' file has the same. */
};

rocfuse_status rocfuse_launch(rocfuse_session *session, const rf_stage *stage);
rocfuse_status rocfuse_read_back(rocfuse_session *session, const rf_readings *readings);
rocfuse_status rocfuse_require(rocfuse_session *session, const rf_conditions *conditions);
rocfuse_status rocfuse_branch(rocfuse_session *session, const rf_control *branch);
rocfuse_status rocfuse_loop(rocfuse_session *session, const rf_control *loop);

int64_t rocfuse_extent(rf_values *v, rf_extent extent);
int64_t rocfuse_add(rf_values *v, int64_t a, int64_t b);
int64_t rocfuse_mul(rf_values *v, int64_t a, int64_t b);
int64_t rocfuse_div(int64_t number, int64_t divisor);
int64_t rocfuse_min(int64_t a, int64_t b);
int64_t rocfuse_max(int64_t a, int64_t b);
int64_t rocfuse_log2(int64_t number);
int64_t rocfuse_reciprocal(int64_t divisor, int64_t bits);

#ifdef RF_SHORT_NAMES
#define E(number) (-1 - (number))
#define NONE {0, NULL}
#define ALL(array) {sizeof(array) / sizeof(array)[0], array}
#define ARRAY(type, ...) {sizeof((type[]){__VA_ARGS__}) / sizeof(type), (const type[]){__VA_ARGS__}}
#define LIST(...) ARRAY(int64_t, __VA_ARGS__)

/* Expressions use ADD and MUL wherever the symbols' ranges do not rule out an overflow. */
#define SYMBOL(number) v->symbols[number]
#define VALUE(number) rocfuse_extent(v, E(number))
#define ADD(a, b) rocfuse_add(v, a, b)
#define MUL(a, b) rocfuse_mul(v, a, b)
#endif

#endif
