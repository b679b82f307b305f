// What the operators share: reading their tensors, and refusing those that don't fit.
#pragma once

#include "kernels.h"
#include "ort.h"

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

#define TRY(call)                  \
    do {                           \
        Status *status = (call);   \
        if (status) return status; \
    } while (0)

#define REQUIRE(condition, message) TRY((condition) ? NULL : CreateStatus(ORT_INVALID_ARGUMENT, OPERATOR ": " message))

typedef struct {
    bool given, is_constant;
    ElementType type;
    size_t rank, count;
    const int64_t *shape;
    void *data;
} Tensor;

typedef struct {
    ElementType type;
    Presence presence;
} Parameter;

typedef struct {
    Operator callbacks;  // which need only `create`, `compute` and `destroy`
    const char *name;
    size_t input_count, output_count;
    const Parameter *inputs, *outputs;
    const char *const *attributes;  // up to a NULL, for a `create` that several operators share
    const char *provider;     // NULL for the CPU
    size_t host_input_count;  // the last so many inputs stay in the host's memory
} Definition;

extern Definition product_operator, masked_attention_operator, spread_operator;
extern Definition attention_operator, rotation_operator, keep_operator, recall_operator, recurrence_operator;

Status *add_operator(Domain *domain, Definition *definition);

// What Python tells hosted_operators.c. Each callback leaves its result alone if it fails.
typedef struct {
    const char *name;
    size_t inputs, host_inputs, outputs;
    const ElementType *output_types;
} Signature;

typedef struct {
    const char *provider;
    size_t count;
    const Signature *signatures;
    void (*create)(size_t signature, const NodeInfo *, const Tensor *host_inputs, int64_t *node);
    void (*compute)(int64_t node, Context *, const Tensor *inputs, bool *succeeded);
    Domain *domain;  // NULL until its first session
} Host;

Status *add_hosted_operators(Domain *domain, const Host *host);

// The one that nodes made from now on are to use.
const Variant *chosen_variant(void);

Status *read_inputs(const Context *context, size_t count, Tensor *inputs);
// Of an input that is no constant, it tells only that it is given.
Status *read_constant(const NodeInfo *info, size_t index, Tensor *input);
Status *make_output(Context *context, size_t index, size_t rank, const int64_t *shape, Tensor *output);

// On the session's threads, if there is enough `work` to repay waking them. It is counted in floats that are touched.
Status *run_tasks(const Context *context, Task *task, size_t count, void *arguments, size_t work);

#define HAS_SHAPE(tensor, ...) \
    has_shape(tensor, sizeof((size_t[]){__VA_ARGS__}) / sizeof(size_t), (size_t[]){__VA_ARGS__})
bool has_shape(const Tensor *tensor, size_t rank, const size_t *shape);

enum { CACHE_LINE = 64 };
static inline uint8_t *aligned(void *address, size_t to) { return (uint8_t *)address + -(uintptr_t)address % to; }

// A matrix on its way to being packed. A hook is called before, when it may give `packed`, and otherwise after too.
typedef struct {
    uint8_t *packed;
    size_t size;
    void *stored[3];  // its values, any low bits and its scales, which nothing else reads
    size_t sizes[3];
} Packing;
extern _Thread_local void (*packing_hook)(Packing *);

typedef struct Region Region;
// NULL if there is no memory. The bytes last until their `owner` is released.
uint8_t *reserve(size_t bytes, Region **owner);
void release(Region *owner);
// Nothing reads these bytes again, so their pages may go back to the system.
void discard(void *address, size_t bytes);
