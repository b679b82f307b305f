// The library's entry points, and what the operators share.
#include "operators.h"

#include <string.h>

enum { LEAST_SHARED_WORK = 8192 };

const Function *ort;
static const Variant *_Atomic chosen;
static Host *chosen_host;
_Thread_local void (*packing_hook)(Packing *);

const Variant *chosen_variant(void) { return chosen ? chosen : variant_at(0); }

static Status *describe(const Value *value, Tensor *tensor) {
    *tensor = (Tensor){.given = value != NULL};
    if (!value) return NULL;
    TRY(GetTensorElementTypeAndShapeDataReference(value, &tensor->type, &tensor->shape, &tensor->rank));
    tensor->count = 1;
    for (size_t axis = 0; axis < tensor->rank; axis++) tensor->count *= tensor->shape[axis];
    return GetTensorMutableData(value, &tensor->data);
}

Status *read_inputs(const Context *context, size_t count, Tensor *inputs) {
    size_t listed;
    TRY(KernelContext_GetInputCount(context, &listed));
    for (size_t i = 0; i < count; i++) {
        const Value *value = NULL;
        if (i < listed) TRY(KernelContext_GetInput(context, i, &value));
        TRY(describe(value, &inputs[i]));
    }
    return NULL;
}

Status *read_constant(const NodeInfo *info, size_t index, Tensor *input) {
    size_t listed, name_bytes = 0;
    const Value *value = NULL;
    int is_constant = 0;
    TRY(KernelInfo_GetInputCount(info, &listed));
    if (index < listed) {
        TRY(KernelInfo_GetInputName(info, index, NULL, &name_bytes));
        TRY(KernelInfoGetConstantInput_tensor(info, index, &is_constant, &value));
    }
    TRY(describe(is_constant ? value : NULL, input));
    input->given = name_bytes > 1;
    input->is_constant = is_constant;
    return NULL;
}

Status *make_output(Context *context, size_t index, size_t rank, const int64_t *shape, Tensor *output) {
    size_t listed;
    Value *value = NULL;
    TRY(KernelContext_GetOutputCount(context, &listed));
    if (index < listed) TRY(KernelContext_GetOutput(context, index, shape, rank, &value));
    return describe(value, output);
}

Status *run_tasks(const Context *context, Task *task, size_t count, void *arguments, size_t work) {
    if (work >= LEAST_SHARED_WORK) return KernelContext_ParallelFor(context, task, count, 0, arguments);
    for (size_t i = 0; i < count; i++) task(arguments, i);
    return NULL;
}

bool has_shape(const Tensor *tensor, size_t rank, const size_t *shape) {
    if (!tensor->given || tensor->rank != rank) return false;
    for (size_t axis = 0; axis < rank; axis++) {
        if ((size_t)tensor->shape[axis] != shape[axis]) return false;
    }
    return true;
}

#define DEFINITION ((const Definition *)op)
static const char *name(const Operator *op) { return DEFINITION->name; }
static const char *provider(const Operator *op) { return DEFINITION->provider; }
static size_t input_count(const Operator *op) { return DEFINITION->input_count; }
static size_t output_count(const Operator *op) { return DEFINITION->output_count; }
static ElementType input_type(const Operator *op, size_t i) { return DEFINITION->inputs[i].type; }
static ElementType output_type(const Operator *op, size_t i) { return DEFINITION->outputs[i].type; }
static Presence input_presence(const Operator *op, size_t i) { return DEFINITION->inputs[i].presence; }
static Presence output_presence(const Operator *op, size_t i) { return DEFINITION->outputs[i].presence; }
static int input_memory(const Operator *op, size_t i) {
    return i + DEFINITION->host_input_count < DEFINITION->input_count ? PROVIDER_MEMORY : HOST_MEMORY;
}

Status *add_operator(Domain *domain, Definition *definition) {
    Operator *op = &definition->callbacks;
    op->version = OPERATOR_VERSION;
    op->name = name;
    op->provider = provider;
    op->input_count = input_count;
    op->output_count = output_count;
    op->input_type = input_type;
    op->output_type = output_type;
    op->input_presence = input_presence;
    op->output_presence = output_presence;
    op->input_memory = input_memory;
    return CustomOpDomain_Add(domain, op);
}

// onnxruntime calls it for each session. Calls must not overlap, since the first makes the domain that all share.
EXPORT Status *RegisterCustomOps(SessionOptions *options, const ApiBase *api) {
    static Domain *domain;
    if (!ort) ort = api->table(ORT_API_VERSION);
    if (chosen_host) {
        if (!chosen_host->domain) {
            TRY(CreateCustomOpDomain("foredraft", &chosen_host->domain));
            TRY(add_hosted_operators(chosen_host->domain, chosen_host));
        }
        return AddCustomOpDomain(options, chosen_host->domain);
    }
    if (!domain) {
        TRY(CreateCustomOpDomain("foredraft", &domain));
        Definition *all[] = {&product_operator, &attention_operator,  &rotation_operator,        &keep_operator,
                             &recall_operator,  &recurrence_operator, &masked_attention_operator, &spread_operator};
        for (size_t i = 0; i < sizeof all / sizeof *all; i++) TRY(add_operator(domain, all[i]));
    }
    return AddCustomOpDomain(options, domain);
}

EXPORT const char *foredraft_variant_name(size_t index) { return variant_at(index) ? variant_at(index)->name : NULL; }

// The next onnxruntime session gets this variant of the CPU's operators.
EXPORT void foredraft_choose_variant(size_t index) { chosen = variant_at(index), chosen_host = NULL; }

// The next onnxruntime session gets this host's operators instead.
EXPORT void foredraft_choose_host(Host *host) { chosen_host = host; }

// For the sessions that this thread opens from now on.
EXPORT void foredraft_set_packing_hook(void (*hook)(Packing *)) { packing_hook = hook; }
