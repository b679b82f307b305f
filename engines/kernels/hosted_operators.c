// Operators whose work Python does, for any provider. It is handed their tensors' addresses, and launches what it
// likes. engines/cuda_kernels/hosting.py is the other side.
#include <stdlib.h>

#include "operators.h"

#define OPERATOR "foredraft"
enum { MOST_INPUTS = 24, MOST_OUTPUTS = 8 };

typedef struct {
    Definition definition;
    Parameter inputs[MOST_INPUTS], outputs[MOST_OUTPUTS];
    const Host *host;
    size_t index;  // of its signature
} Hosted;

typedef struct {
    const Hosted *hosted;
    int64_t number;
} Node;

static Status *create(const Operator *op, const Function *table, const NodeInfo *info, void **kernel) {
    (void)table;
    const Hosted *hosted = (const Hosted *)op;
    const Definition *definition = &hosted->definition;
    const size_t first = definition->input_count - definition->host_input_count;
    Tensor host_inputs[MOST_INPUTS];
    for (size_t i = 0; i < definition->host_input_count; i++) {
        TRY(read_constant(info, first + i, &host_inputs[i]));
        REQUIRE(host_inputs[i].is_constant || !host_inputs[i].given, "its weights must be constants");
    }
    int64_t number = -1;
    hosted->host->create(hosted->index, info, host_inputs, &number);
    REQUIRE(number >= 0, "a node was refused");
    Node *node = *kernel = malloc(sizeof *node);
    REQUIRE(node, "out of memory");
    *node = (Node){hosted, number};
    return NULL;
}

static Status *compute(void *kernel, Context *context) {
    const Node *node = kernel;
    const Definition *definition = &node->hosted->definition;
    Tensor inputs[MOST_INPUTS];
    TRY(read_inputs(context, definition->input_count - definition->host_input_count, inputs));
    bool succeeded = false;
    node->hosted->host->compute(node->number, context, inputs, &succeeded);
    REQUIRE(succeeded, "a node failed");
    return NULL;
}

// What this allocates lasts as long as the process, like the domain.
Status *add_hosted_operators(Domain *domain, const Host *host) {
    for (size_t index = 0; index < host->count; index++) {
        const Signature *signature = &host->signatures[index];
        REQUIRE(signature->inputs <= MOST_INPUTS && signature->outputs <= MOST_OUTPUTS,
                "an operator has too many tensors");
        Hosted *hosted = malloc(sizeof *hosted);
        REQUIRE(hosted, "out of memory");
        *hosted = (Hosted){.host = host, .index = index};
        for (size_t i = 0; i < signature->inputs; i++) hosted->inputs[i] = (Parameter){ANY_TYPE, OPTIONAL};
        for (size_t i = 0; i < signature->outputs; i++)
            hosted->outputs[i] = (Parameter){signature->output_types[i], OPTIONAL};
        hosted->definition = (Definition){
            .callbacks = {.create = create, .compute = compute, .destroy = free},
            .name = signature->name,
            .input_count = signature->inputs,
            .output_count = signature->outputs,
            .inputs = hosted->inputs,
            .outputs = hosted->outputs,
            .provider = host->provider,
            .host_input_count = signature->host_inputs,
        };
        TRY(add_operator(domain, &hosted->definition));
    }
    return NULL;
}

static bool succeeded(Status *status) {
    if (status) ReleaseStatus(status);
    return !status;
}

// `kind` is 'i' for an int64, 'f' for a float, or 's' for a text, which must fit `size` bytes.
EXPORT bool foredraft_read_attribute(const NodeInfo *info, const char *name, char kind, void *value, size_t size) {
    if (kind == 's') return succeeded(KernelInfoGetAttribute_string(info, name, value, &size));
    return succeeded(kind == 'i' ? KernelInfoGetAttribute_int64(info, name, value)
                                 : KernelInfoGetAttribute_float(info, name, value));
}

// The address is null if the node lacks that output. False if there is no memory for it.
EXPORT bool foredraft_make_output(Context *context, size_t index, size_t rank, const int64_t *shape, void **address) {
    Tensor output = {0};
    const bool is_made = succeeded(make_output(context, index, rank, shape, &output));
    *address = output.data;
    return is_made;
}
