// What the C tests share: checks, short descriptions, and memory to run a program in.
#pragma once

#include <qfuse.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(condition)                                                                              \
    do {                                                                                                \
        if (!(condition)) {                                                                             \
            fprintf(stderr, "line %d: %s\nlast error: %s\n", __LINE__, #condition, qfuse_last_error()); \
            exit(1);                                                                                    \
        }                                                                                               \
    } while (0)
#define OK(call) REQUIRE((call) == QFUSE_OK)
#define FAILS(status, cause, call) REQUIRE((call) == (status) && strstr(qfuse_last_error(), cause))
#define REFUSED(cause, call) FAILS(QFUSE_INVALID, cause, call)

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define TENSOR(type, ...)                                                              \
    {                                                                                  \
        .dtype = type, .rank = COUNT(((size_t[]){__VA_ARGS__})), .dims = {__VA_ARGS__} \
    }
#define OPERAND(...) {sizeof(qfuse_operand), __VA_ARGS__}
#define SCALED(by, zero) &(qfuse_quantization){sizeof(qfuse_quantization), .scale = by, .zero_point = zero}
#define LIST(...) (qfuse_operand[]){__VA_ARGS__}, COUNT(((qfuse_operand[]){__VA_ARGS__}))
#define OPERATION(...) &(qfuse_operation){sizeof(qfuse_operation), __VA_ARGS__}
#define CONSTANT(type, values, ...)                                                                   \
    OPERAND({values, sizeof values, type, .rank = COUNT(((size_t[]){__VA_ARGS__})), .dims = {__VA_ARGS__}}, \
            .is_constant = 1)
#define RESULT(...) .result = &(qfuse_operand)OPERAND(__VA_ARGS__)

static qfuse_device_options options = {.struct_size = sizeof options};
static qfuse_device *device;

// Opens the device that the program's argument names.
static void open_device(int argc, char **argv) {
    const char *kinds[] = {"auto", "cuda", "intel", "cpu", "reference"};
    REQUIRE(argc == 2);
    while (strcmp(argv[1], kinds[options.kind]) != 0) REQUIRE(options.kind++ != QFUSE_REFERENCE);
    OK(qfuse_device_create(&options, &device));
}

// The arguments of a run: a stream, and one buffer for a program's one input, one output and workspace.
typedef struct {
    qfuse_stream *stream;
    qfuse_buffer *buffer;
    qfuse_tensor input, output;
    void *workspace;
    size_t workspace_bytes;
} RunArgs;

static RunArgs args_for(const qfuse_device *on, const qfuse_program *program, const void *input) {
    enum { SLOT = 1024 };
    qfuse_program_info info = {.struct_size = sizeof info};
    OK(qfuse_program_describe(program, &info));
    REQUIRE(info.input_count == 1 && info.output_count == 1);
    RunArgs args = {.input = info.inputs[0], .output = info.outputs[0], .workspace_bytes = info.workspace_bytes};
    OK(qfuse_stream_create(on, &args.stream));
    OK(qfuse_buffer_create(on, 2 * SLOT + args.workspace_bytes, &args.input.data, &args.buffer));
    args.output.data = (char *)args.input.data + SLOT;
    args.workspace = (char *)args.output.data + SLOT;
    OK(qfuse_stream_upload(args.stream, args.input.data, input, args.input.bytes));
    return args;
}

static qfuse_status run(const qfuse_program *program, RunArgs args) {
    return qfuse_program_run(program, args.stream, &args.input, 1, &args.output, 1, args.workspace,
                             args.workspace_bytes);
}

static int holds(RunArgs args, const void *expected) {
    char result[1024];
    OK(qfuse_stream_download(args.stream, result, args.output.data, args.output.bytes));
    return memcmp(result, expected, args.output.bytes) == 0;
}

static void release(RunArgs args) {
    qfuse_buffer_destroy(args.buffer);
    qfuse_stream_destroy(args.stream);
}

// Whether a program, which is then destroyed, gives `expected` in the last of so many runs.
static inline int gives(qfuse_program *program, int runs, const void *input, const void *expected) {
    RunArgs args = args_for(device, program, input);
    while (runs--) OK(run(program, args));
    int is_right = holds(args, expected);
    release(args);
    qfuse_program_destroy(program);
    return is_right;
}

static inline qfuse_program *prepared(const qfuse_operation *operation) {
    qfuse_program *program;
    OK(qfuse_program_from_operation(device, operation, NULL, &program));
    return program;
}

static const float SQUARE[] = {1, -2, 3, 6};
static const qfuse_operand IMAGE = OPERAND(.tensor = {.dtype = QFUSE_F32, .rank = 4, .dims = {1, 1, 2, 2}});
