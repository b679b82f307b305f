// What the operators need of onnxruntime's C API, whose wheel has no headers.
//
// The API is a table of functions that is only ever appended to, so each is known by its index.
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { ORT_API_VERSION = 24, ORT_INVALID_ARGUMENT = 2 };
typedef enum { ANY_TYPE = 0, FLOAT32 = 1, UINT8 = 2, INT8 = 3, INT32 = 6, INT64 = 7, FLOAT16 = 10 } ElementType;
enum { PROVIDER_MEMORY = 0, HOST_MEMORY = -2 };
typedef enum { REQUIRED, OPTIONAL } Presence;

typedef struct Status Status;  // NULL is success
typedef struct Value Value;
typedef struct NodeInfo NodeInfo;
typedef struct Context Context;
typedef struct Domain Domain;
typedef struct SessionOptions SessionOptions;
typedef void (*Function)(void);

typedef struct {
    const Function *(*table)(uint32_t version);
} ApiBase;

typedef struct Operator Operator;
struct Operator {
    uint32_t version;
    Function create_without_status;
    const char *(*name)(const Operator *);
    const char *(*provider)(const Operator *);
    ElementType (*input_type)(const Operator *, size_t);
    size_t (*input_count)(const Operator *);
    ElementType (*output_type)(const Operator *, size_t);
    size_t (*output_count)(const Operator *);
    Function compute_without_status;
    void (*destroy)(void *kernel);
    Presence (*input_presence)(const Operator *, size_t);
    Presence (*output_presence)(const Operator *, size_t);
    int (*input_memory)(const Operator *, size_t);
    Function for_variadic_arguments[4];
    Status *(*create)(const Operator *, const Function *table, const NodeInfo *, void **kernel);
    Status *(*compute)(void *kernel, Context *);
};
enum { OPERATOR_VERSION = 16 };  // at which it ended there

extern const Function *ort;

#define ORT(index, result, ...) ((result (*)(__VA_ARGS__))ort[index])
#define CreateStatus ORT(0, Status *, int, const char *)
#define CreateCustomOpDomain ORT(26, Status *, const char *, Domain **)
#define CustomOpDomain_Add ORT(27, Status *, Domain *, const Operator *)
#define AddCustomOpDomain ORT(28, Status *, SessionOptions *, Domain *)
#define GetTensorMutableData ORT(51, Status *, const Value *, void **)
#define KernelInfoGetAttribute_float ORT(85, Status *, const NodeInfo *, const char *, float *)
#define KernelInfoGetAttribute_int64 ORT(86, Status *, const NodeInfo *, const char *, int64_t *)
#define KernelInfoGetAttribute_string ORT(87, Status *, const NodeInfo *, const char *, char *, size_t *)
#define KernelContext_GetInputCount ORT(88, Status *, const Context *, size_t *)
#define KernelContext_GetOutputCount ORT(89, Status *, const Context *, size_t *)
#define KernelContext_GetInput ORT(90, Status *, const Context *, size_t, const Value **)
#define KernelContext_GetOutput ORT(91, Status *, Context *, size_t, const int64_t *, size_t, Value **)
#define ReleaseStatus ORT(93, void, Status *)
#define KernelInfo_GetInputCount ORT(230, Status *, const NodeInfo *, size_t *)
#define KernelInfo_GetInputName ORT(232, Status *, const NodeInfo *, size_t, char *, size_t *)
#define KernelInfoGetConstantInput_tensor ORT(249, Status *, const NodeInfo *, size_t, int *, const Value **)
#define KernelContext_ParallelFor ORT(274, Status *, const Context *, void (*)(void *, size_t), size_t, size_t, void *)
#define GetTensorElementTypeAndShapeDataReference \
    ORT(414, Status *, const Value *, ElementType *, const int64_t **, size_t *)
