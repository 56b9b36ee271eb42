// What qfuse.h promises, on the device that the argument names. QFUSE_CACHE_DIR names an empty folder.
#include <math.h>
#include <pthread.h>
#include <qfuse.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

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

// A stream, and one buffer for a program's one input, one output and workspace.
typedef struct {
    qfuse_stream *stream;
    qfuse_buffer *buffer;
    qfuse_tensor input, output;
    void *workspace;
    size_t workspace_bytes;
} Rig;

static Rig rig_for(const qfuse_device *on, const qfuse_program *program, const void *input) {
    enum { SLOT = 1024 };
    qfuse_program_info info = {.struct_size = sizeof info};
    OK(qfuse_program_describe(program, &info));
    REQUIRE(info.input_count == 1 && info.output_count == 1);
    Rig rig = {.input = info.inputs[0], .output = info.outputs[0], .workspace_bytes = info.workspace_bytes};
    OK(qfuse_stream_create(on, &rig.stream));
    OK(qfuse_buffer_create(on, 2 * SLOT + rig.workspace_bytes, &rig.input.data, &rig.buffer));
    rig.output.data = (char *)rig.input.data + SLOT;
    rig.workspace = (char *)rig.output.data + SLOT;
    OK(qfuse_stream_upload(rig.stream, rig.input.data, input, rig.input.bytes));
    return rig;
}

static qfuse_status run(const qfuse_program *program, Rig rig) {
    return qfuse_program_run(program, rig.stream, &rig.input, 1, &rig.output, 1, rig.workspace,
                             rig.workspace_bytes);
}

static int holds(Rig rig, const void *expected) {
    char result[1024];
    OK(qfuse_stream_download(rig.stream, result, rig.output.data, rig.output.bytes));
    return memcmp(result, expected, rig.output.bytes) == 0;
}

static void release(Rig rig) {
    qfuse_buffer_destroy(rig.buffer);
    qfuse_stream_destroy(rig.stream);
}

// Whether a program, which is then destroyed, gives `expected` in the last of so many runs.
static int gives(qfuse_program *program, int runs, const void *input, const void *expected) {
    Rig rig = rig_for(device, program, input);
    while (runs--) OK(run(program, rig));
    int is_right = holds(rig, expected);
    release(rig);
    qfuse_program_destroy(program);
    return is_right;
}

static qfuse_program *prepared(const qfuse_operation *operation) {
    qfuse_program *program;
    OK(qfuse_program_from_operation(device, operation, NULL, &program));
    return program;
}

static const float SQUARE[] = {1, -2, 3, 6}, RECTIFIED[] = {1, 0, 3, 6};
static const qfuse_operand IMAGE = OPERAND(.tensor = {.dtype = QFUSE_F32, .rank = 4, .dims = {1, 1, 2, 2}});
static const qfuse_operation RELU = {sizeof RELU, QFUSE_POINTWISE, &IMAGE, 1, "relu", .result = &IMAGE};

static void each_op_computes_what_it_names(void) {
    const struct {
        qfuse_op op;
        float value;
    } folds[] = {{QFUSE_POOL_MAX, 6},    {QFUSE_POOL_AVERAGE, 2}, {QFUSE_POOL_AVERAGE_WITH_PADDING, 1},
                 {QFUSE_REDUCE_MEAN, 2}, {QFUSE_REDUCE_SUM, 8},   {QFUSE_REDUCE_MAX, 6},
                 {QFUSE_REDUCE_MIN, -2}};
    for (size_t at = 0; at < COUNT(folds); at++) {
        qfuse_program *fold =
            prepared(OPERATION(folds[at].op, &IMAGE, 1, RESULT(.tensor = TENSOR(QFUSE_F32, 1, 1, 1, 1)),
                               .kernel = {4, 2}, .pad_before = {1, 0}, .pad_after = {1, 0}));
        REQUIRE(gives(fold, 1, SQUARE, &folds[at].value));
    }
    qfuse_program *softmax =
        prepared(OPERATION(QFUSE_SOFTMAX, &IMAGE, 1, "round", .result = &IMAGE, .axis = 3));
    REQUIRE(gives(softmax, 1, SQUARE, (float[]){1, 0, 0, 1}));

    qfuse_program *gate = prepared(OPERATION(QFUSE_POINTWISE, &IMAGE, 1,
                                             RESULT(.tensor = TENSOR(QFUSE_F32, 1, 1, 2, 1)), .gate = "neg"));
    REQUIRE(gives(gate, 1, SQUARE, (float[]){2, -18}));

    const qfuse_operand column =
        OPERAND({(float[]){7, 8}, 8, QFUSE_F32, .rank = 4, .dims = {1, 1, 2, 1}}, .is_constant = 1);
    qfuse_program *concat = prepared(OPERATION(QFUSE_CONCAT, LIST(IMAGE, column),
                                               RESULT(.tensor = TENSOR(QFUSE_F32, 1, 1, 2, 3)), .axis = 3));
    REQUIRE(gives(concat, 1, SQUARE, (float[]){1, -2, 7, 3, 6, 8}));

    // The second run adds half of the first one's result.
    qfuse_program *chain =
        prepared(OPERATION(QFUSE_POINTWISE, &IMAGE, 1, "clip:0:1e+09+mul+sum", &column, 1,
                           RESULT(TENSOR(QFUSE_S8, 1, 1, 2, 2), .quantization = SCALED(1, 0)),
                           .old_quantization = SCALED(0.5, 0)));
    REQUIRE(gives(chain, 2, (float[]){2, -2, 3, 6}, (int8_t[]){21, 0, 36, 72}));
}

// As `gives`, for one run that writes floats, up to their rounding.
static int nearly_gives(qfuse_program *program, const void *input, const double *expected) {
    Rig rig = rig_for(device, program, input);
    float result[256];
    OK(run(program, rig));
    OK(qfuse_stream_download(rig.stream, result, rig.output.data, rig.output.bytes));
    int is_right = 1;
    for (size_t at = 0; at < rig.output.bytes / sizeof *result; at++)
        is_right &= fabs(result[at] - expected[at]) < 1e-5;
    release(rig);
    qfuse_program_destroy(program);
    return is_right;
}

// An operation whose first operand alone is not a constant, as an operator or as the one node of a graph.
static qfuse_program *prepared_as(int is_graph, const qfuse_operation *operation) {
    if (!is_graph) return prepared(operation);
    qfuse_operand operands[8];
    qfuse_operation node = *operation;
    node.operands = memcpy(operands, node.operands, node.operand_count * sizeof *operands);
    qfuse_graph *graph;
    qfuse_value result;
    qfuse_program *program;
    OK(qfuse_graph_create(&graph));
    OK(qfuse_graph_input(graph, "x", &operands[0].tensor, &operands[0].value));
    OK(qfuse_graph_operation(graph, NULL, &node, &result));
    OK(qfuse_graph_output(graph, "y", result));
    OK(qfuse_program_from_graph(device, graph, NULL, &program));
    qfuse_graph_destroy(graph);
    return program;
}

static void norms_agree_with_plain_loops(int is_graph) {
    float rows[2][3] = {{1, -2, 7}, {0.5, 0.25, 3}}, gain[] = {2, -1, 0.5}, bias[] = {0, 1, -3};
    const qfuse_operand matrix = OPERAND(.tensor = TENSOR(QFUSE_F32, 2, 3));
    for (int is_layer = 0; is_layer < 2; is_layer++) {
        double expected[6];
        for (int row = 0; row < 2; row++) {
            double mean = is_layer * (rows[row][0] + rows[row][1] + rows[row][2]) / 3.0, square = 0.25;
            for (int at = 0; at < 3; at++) square += pow(rows[row][at] - mean, 2) / 3;
            for (int at = 0; at < 3; at++)
                expected[3 * row + at] = (rows[row][at] - mean) / sqrt(square) * gain[at] + bias[at];
        }
        const qfuse_operation *norm =
            OPERATION(is_layer ? QFUSE_LAYER_NORM : QFUSE_RMS_NORM, &matrix, 1, "mul+add",
                      LIST(CONSTANT(QFUSE_F32, gain, 3), CONSTANT(QFUSE_F32, bias, 3)), .result = &matrix,
                      .epsilon = 0.25);
        REQUIRE(nearly_gives(prepared_as(is_graph, norm), rows, expected));
    }
}

static void attention_agrees_with_plain_loops(int is_graph) {
    enum { HEADS = 2, QUERIES = 2, KEYS = 3, SIZE = 4 };
    int8_t query[HEADS][QUERIES][SIZE], key[KEYS][SIZE];
    float value[KEYS][SIZE], mask[QUERIES][KEYS] = {{0, 1, -INFINITY}, {0, 0, -1}}, share[] = {1, 0.5, 2};
    for (int at = 0; at < HEADS * QUERIES * SIZE; at++) ((int8_t *)query)[at] = at * 5 % 11 - 4;
    for (int at = 0; at < KEYS * SIZE; at++) {
        key[at / SIZE][at % SIZE] = at * 3 % 7 - 3;
        value[at / SIZE][at % SIZE] = at % 5 - 1.5;
    }
    double expected[HEADS * QUERIES * SIZE] = {0};
    for (int row = 0; row < HEADS * QUERIES; row++) {
        double weights[KEYS], total = 0;
        for (int k = 0; k < KEYS; k++) {
            double score = 0;
            for (int d = 0; d < SIZE; d++)
                score += (query[row / QUERIES][row % QUERIES][d] - 1) * 0.5 * key[k][d] * 0.25;
            total += weights[k] = exp(score * 0.5 + mask[row % QUERIES][k]);
        }
        for (int k = 0; k < KEYS; k++)
            for (int d = 0; d < SIZE; d++) expected[row * SIZE + d] -= weights[k] / total * share[k] * value[k][d];
    }

    // The heads share keys and values, and the key is stored with each one's features together.
    const qfuse_operand operands[] = {
        OPERAND(TENSOR(QFUSE_S8, HEADS, QUERIES, SIZE), .quantization = SCALED(0.5, 1)),
        OPERAND({key, sizeof key, QFUSE_S8, QFUSE_STRIDED, 2, {SIZE, KEYS}, .strides = {1, SIZE}},
                .is_constant = 1, .quantization = SCALED(0.25, 0)),
        CONSTANT(QFUSE_F32, value, KEYS, SIZE), CONSTANT(QFUSE_F32, mask, QUERIES, KEYS),
        CONSTANT(QFUSE_F32, share, KEYS)};
    qfuse_operation *attention = OPERATION(QFUSE_ATTENTION, operands, COUNT(operands), "neg",
                                           RESULT(.tensor = TENSOR(QFUSE_F32, HEADS, QUERIES, SIZE)),
                                           .scores = "mul:0.5+add", .probabilities = "mul");
    REQUIRE(nearly_gives(prepared_as(is_graph, attention), query, expected));

    qfuse_program *program;
    attention->probabilities = NULL;
    REFUSED("too many", qfuse_program_from_operation(device, attention, NULL, &program));
    attention->probabilities = "mul+mul";
    REFUSED("too few", qfuse_program_from_operation(device, attention, NULL, &program));
    attention->scores = "scale";
    REFUSED("scores", qfuse_program_from_operation(device, attention, NULL, &program));
}

static void an_embedding_is_gathered(void) {
    int8_t words[] = {1, 2, 3, 4, 5, 6};
    qfuse_operand operands[] = {CONSTANT(QFUSE_S8, words, 3, 2), OPERAND(.tensor = TENSOR(QFUSE_S64, 2, 1))};
    operands[0].quantization = SCALED(0.5, 1);
    const qfuse_operation *gather =
        OPERATION(QFUSE_GATHER, operands, 2, RESULT(.tensor = TENSOR(QFUSE_F32, 2, 2)));
    REQUIRE(gives(prepared(gather), 1, (int64_t[]){-1, 1}, (float[]){2, 2.5, 1, 1.5}));

    qfuse_program *program = prepared(gather);
    Rig rig = rig_for(device, program, (int64_t[]){0, 3});
    REQUIRE(run(program, rig) == QFUSE_INVALID || qfuse_stream_wait(rig.stream) == QFUSE_INVALID);
    release(rig);
    qfuse_program_destroy(program);
}

static void images_are_gathered_and_resampled(int is_graph) {
    int32_t rows[] = {1, -1}, columns[] = {1, 0, 0, 1, 1, 1};
    float weights[] = {0, 1, 0.5, 0.5, 1, 0};
    const qfuse_operation *gather =
        OPERATION(QFUSE_GATHER, LIST(IMAGE, CONSTANT(QFUSE_S32, columns, 1, 1, 1, 6)),
                  RESULT(.tensor = TENSOR(QFUSE_F32, 1, 1, 2, 6)), .axis = 3);
    REQUIRE(gives(prepared_as(is_graph, gather), 1, SQUARE, (float[]){-2, 1, 1, -2, -2, -2, 6, 3, 3, 6, 6, 6}));

    // The second row and then padding, each with a mean between its two columns.
    qfuse_operand operands[] = {IMAGE, CONSTANT(QFUSE_S32, rows, 2, 1), CONSTANT(QFUSE_S32, columns, 3, 2),
                                CONSTANT(QFUSE_F32, weights, 3, 2)};
    qfuse_operation *resample = OPERATION(QFUSE_RESAMPLE, operands, COUNT(operands),
                                          RESULT(.tensor = TENSOR(QFUSE_F32, 1, 1, 2, 3)), .axis = 2, .fill = 9);
    REQUIRE(gives(prepared_as(is_graph, resample), 1, SQUARE, (float[]){3, 4.5, 6, 9, 9, 9}));

    qfuse_program *program;
    resample->axis = 3;
    REFUSED("axis 4", qfuse_program_from_operation(device, resample, NULL, &program));
    resample->axis = SIZE_MAX;
    REFUSED("no axis", qfuse_program_from_operation(device, resample, NULL, &program));
    resample->axis = 2, operands[1] = operands[3];
    REFUSED("s32 indices", qfuse_program_from_operation(device, resample, NULL, &program));
    operands[1] = IMAGE;
    REFUSED("constants", qfuse_program_from_operation(device, resample, NULL, &program));
}

// The recipe of docs/engines.md. From -2 to 6 a step is 8/255, and 0 is 63.75 steps up.
static void a_graph_quantizes_dynamically(void) {
    const qfuse_operand number = OPERAND(.tensor = TENSOR(QFUSE_F32, 1, 1, 1, 1));
    qfuse_operand x = OPERAND(.value = 0), low = x, scale = x, zero = x;
    qfuse_quantization steps = {sizeof steps, .scales = &scale};
    qfuse_graph *graph;
    qfuse_value y;
    OK(qfuse_graph_create(&graph));
    OK(qfuse_graph_input(graph, "x", &IMAGE.tensor, &x.value));
#define NODE(value, ...) OK(qfuse_graph_operation(graph, NULL, OPERATION(__VA_ARGS__), &value))
    NODE(low.value, QFUSE_REDUCE_MIN, &x, 1, "min:0", .result = &number);
    NODE(scale.value, QFUSE_REDUCE_MAX, &x, 1, "max:0+sub+div:255", &low, 1, .result = &number);
    NODE(zero.value, QFUSE_POINTWISE, &low, 1, "neg", RESULT(TENSOR(QFUSE_U8, 1, 1, 1, 1), .quantization = &steps));
    steps.zero_points = &zero;
    NODE(y, QFUSE_POINTWISE, &x, 1, RESULT(TENSOR(QFUSE_U8, 1, 1, 2, 2), .quantization = &steps));
    OK(qfuse_graph_output(graph, "y", y));
    qfuse_program *program;
    OK(qfuse_program_from_graph(device, graph, NULL, &program));
    qfuse_graph_destroy(graph);
    REQUIRE(gives(program, 1, SQUARE, (uint8_t[]){96, 0, 160, 255}));
}

static void bad_descriptions_are_refused(void) {
    qfuse_program *program = (qfuse_program *)&program;
    REFUSED("device is null", qfuse_program_from_operation(NULL, &RELU, NULL, &program));
    REQUIRE(program == NULL);
    REFUSED("operation is null", qfuse_program_from_operation(device, NULL, NULL, &program));
    REFUSED("program is null", qfuse_program_from_operation(device, &RELU, NULL, NULL));

    qfuse_operation operation;
    qfuse_operand source;
#define SPOILED(cause, change)                                              \
    operation = RELU, source = IMAGE, operation.operands = &source, change; \
    REFUSED(cause, qfuse_program_from_operation(device, &operation, NULL, &program))
    SPOILED("struct_size 0", operation.struct_size = 0);
    SPOILED("op cannot be 99", operation.op = (qfuse_op)99);
    SPOILED("too few", operation.op = QFUSE_LINEAR);
    SPOILED("operands is null", operation.operands = NULL);
    SPOILED("result is null", operation.result = NULL);
    SPOILED("unknown function", operation.post_ops = "relu+rleu");
    SPOILED("one unary function", operation.gate = "add");
    SPOILED("for attention", operation.scores = "mul:2");
    SPOILED("epsilon is -1", (operation.op = QFUSE_RMS_NORM, operation.epsilon = -1));
    SPOILED("not UTF-8", operation.post_ops = "\xff");
    SPOILED("reads 1 argument(s), not 0", operation.post_ops = "add");
    SPOILED("operands[0]: dtype is not set", source.tensor.dtype = QFUSE_NO_DTYPE);
    SPOILED("layout cannot be -1", source.tensor.layout = (qfuse_layout)-1);
    SPOILED("9 axes", source.tensor.rank = 9);
    SPOILED("overflows", source.tensor.dims[0] = SIZE_MAX);
    SPOILED("it has 0 bytes", source.is_constant = 1);
    SPOILED("null", (source.is_constant = 1, source.tensor.bytes = 16));
    SPOILED("only a graph", source.value = 1);
    const qfuse_quantization circular = {sizeof circular, .scales = &source};
    SPOILED("cannot be quantized", source.quantization = &circular);

    qfuse_device *other;
    REFUSED("threads", qfuse_device_create(
                           &(qfuse_device_options){sizeof options, QFUSE_REFERENCE, .threads = 2}, &other));
    REFUSED("ordinal", qfuse_device_create(&(qfuse_device_options){sizeof options, .ordinal = 1}, &other));
    FAILS(QFUSE_UNAVAILABLE, "cuda",
          qfuse_device_create(&(qfuse_device_options){sizeof options, QFUSE_CUDA, .ordinal = 999}, &other));
    qfuse_device_destroy(NULL), qfuse_stream_destroy(NULL), qfuse_buffer_destroy(NULL);
    qfuse_graph_destroy(NULL), qfuse_program_destroy(NULL);
}

static void a_newer_callers_structs_are_read(void) {
    struct {
        qfuse_operand known;
        size_t added;
    } operands[] = {{IMAGE, 0}, {IMAGE, 0}};
    operands[0].known.struct_size = operands[1].known.struct_size = sizeof *operands;
    const qfuse_operation *concat =
        OPERATION(QFUSE_CONCAT, &operands[0].known, 2, RESULT(.tensor = TENSOR(QFUSE_F32, 2, 1, 2, 2)));
    qfuse_program *program = prepared(concat);

    struct {
        qfuse_program_info known;
        size_t added;
    } info = {{.struct_size = sizeof info}, 42};
    OK(qfuse_program_describe(program, &info.known));
    REQUIRE(info.known.input_count == 2 && info.known.struct_size == sizeof info && info.added == 42);
    qfuse_program_destroy(program);

    operands[1].added = 1;
    FAILS(QFUSE_UNSUPPORTED, "newer qfuse", qfuse_program_from_operation(device, concat, NULL, &program));
}

static void an_older_callers_struct_is_read(void) {
    qfuse_operation relu = RELU;
    relu.struct_size = offsetof(qfuse_operation, scores), relu.scores = "past its end";
    REQUIRE(gives(prepared(&relu), 1, SQUARE, RECTIFIED));
}

static void bad_runs_are_refused(void) {
    qfuse_program *relu = prepared(&RELU);
    Rig good = rig_for(device, relu, SQUARE), rig;
#define MISRUN(cause, change) \
    rig = good, change;       \
    REFUSED(cause, run(relu, rig))
    MISRUN("stream is null", rig.stream = NULL);
    MISRUN("input 0: the pointer is null", rig.input.data = NULL);
    MISRUN("output 0: it has 15 bytes", rig.output.bytes = 15);
    MISRUN("was described", rig.input.dims[3] = 1);
    MISRUN("was described", rig.output.dtype = QFUSE_S32);
    MISRUN("not aligned", rig.input.data = (char *)rig.input.data + 1);
    MISRUN("overlaps", rig.output.data = rig.input.data);
    if (options.kind == QFUSE_CUDA) {
        MISRUN("in host memory", rig.input.data = (void *)SQUARE);
        REFUSED("in cuda:0 memory", qfuse_stream_download(good.stream, good.output.data, good.input.data, 4));
    }
    REFUSED("program is null", run(NULL, good));
    REFUSED("0 inputs", qfuse_program_run(relu, good.stream, NULL, 0, &good.output, 1, NULL, 0));
    REFUSED("outputs is null", qfuse_program_run(relu, good.stream, &good.input, 1, NULL, 1, NULL, 0));
    REFUSED("from: the pointer is null", qfuse_stream_upload(good.stream, good.input.data, NULL, 4));
    REQUIRE(holds(good, (float[4]){0}));
    release(good);
    REQUIRE(gives(relu, 1, SQUARE, RECTIFIED));
}

static void a_built_graph_is_fused(void) {
    const qfuse_operand weights = OPERAND({(int8_t[]){1, 0, 1, -1}, 4, QFUSE_S8, .rank = 2, .dims = {2, 2}},
                                          .is_constant = 1, .quantization = SCALED(2, 0));
    const qfuse_operand floats = OPERAND(.tensor = TENSOR(QFUSE_F32, 2, 2));
    qfuse_graph *graph;
    qfuse_value x, w;
    OK(qfuse_graph_create(&graph));
    OK(qfuse_graph_input(graph, "x", &(qfuse_tensor)TENSOR(QFUSE_U8, 4), &x));
    OK(qfuse_graph_view(graph, x, QFUSE_RESHAPE, (size_t[]){2, 2}, 2, &x));
    OK(qfuse_graph_operation(graph, NULL, OPERATION(QFUSE_POINTWISE, &weights, 1, .result = &floats), &w));
    const qfuse_operand stored = OPERAND(.value = x, .quantization = SCALED(0.5, 10));
    OK(qfuse_graph_operation(graph, NULL, OPERATION(QFUSE_POINTWISE, &stored, 1, .result = &floats), &x));
    const qfuse_operand factors[] = {OPERAND(.value = x), OPERAND(.value = w)};
    OK(qfuse_graph_operation(graph, "dense", OPERATION(QFUSE_LINEAR, factors, 2, .result = &floats), &x));
    const qfuse_operand product = OPERAND(.value = x);
    OK(qfuse_graph_operation(graph, "relu",
                             OPERATION(QFUSE_POINTWISE, &product, 1, "relu", .result = &floats), &x));
    OK(qfuse_graph_output(graph, "y", x));
    REFUSED("no value 99", qfuse_graph_output(graph, "z", 99));
    REFUSED("4 numbers", qfuse_graph_view(graph, x, QFUSE_SLICE, NULL, 0, &w));
    REFUSED("node \"wide\"",
            qfuse_graph_operation(graph, "wide", OPERATION(QFUSE_LINEAR, factors, 2, .result = &IMAGE), &w));

    for (uint32_t no_fuse = 0; no_fuse < 2; no_fuse++) {
        qfuse_program *program;
        qfuse_program_info info = {.struct_size = sizeof info};
        OK(qfuse_program_from_graph(
            device, graph, &(qfuse_program_options){sizeof(qfuse_program_options), .no_fuse = no_fuse},
            &program));
        OK(qfuse_program_describe(program, &info));
        REQUIRE(info.step_count == 1 + no_fuse && strstr(info.steps, "dense: linear"));
        REQUIRE(strcmp(info.input_names[0], "x") == 0 && strcmp(info.output_names[0], "y") == 0);
        REQUIRE(gives(program, 1, (uint8_t[]){11, 12, 13, 6}, (float[]){3, 0, 0, 4}));
    }
    qfuse_graph_destroy(graph);
}

static void a_model_is_loaded(void) {
    qfuse_model model = {sizeof model, "assets/digits.onnx", .dim_names = (const char *[]){"batch"},
                         .dim_lengths = (size_t[]){2}, .dim_count = 1};
    qfuse_graph *graph;
    qfuse_program *program;
    OK(qfuse_graph_load(&model, &graph));
    REFUSED("loaded", qfuse_graph_output(graph, "more", 1));
    OK(qfuse_program_from_graph(device, graph, NULL, &program));
    qfuse_graph_destroy(graph);

    // A blank image, and an upright stroke.
    float images[2][8][8] = {0}, scores[2][10];
    for (int row = 0; row < 8; row++) images[1][row][3] = images[1][row][4] = 1;
    Rig good = rig_for(device, program, images), rig = good;
    rig.workspace_bytes--;
    REFUSED("the workspace has", run(program, rig));
    rig = good, rig.workspace = NULL;
    REFUSED("the workspace: the pointer is null", run(program, rig));
    OK(run(program, good));
    OK(qfuse_stream_download(good.stream, scores, good.output.data, sizeof scores));
    for (int digit = 0; digit < 10; digit++) REQUIRE(digit == 1 || scores[1][digit] < scores[1][1]);
    release(good);
    qfuse_program_destroy(program);

    model.path = "assets/missing.onnx";
    REFUSED("missing.onnx", qfuse_graph_load(&model, &graph));
    REFUSED("ONNX", qfuse_graph_load(&(qfuse_model){sizeof model, .data = "\xff\xff", .bytes = 2}, &graph));
}

static int cache_has_tuning(void) {
    char path[4096];
    snprintf(path, sizeof path, "%s/tuning", getenv("QFUSE_CACHE_DIR"));
    return access(path, F_OK) == 0;
}

static void tuning_fills_the_cache(void) {
    qfuse_program *relu;
    qfuse_program_options tuned = {sizeof tuned, .tune_seconds = -1};
    REFUSED("tune_seconds", qfuse_program_from_operation(device, &RELU, &tuned, &relu));
    REQUIRE(!cache_has_tuning());
    tuned.tune_seconds = 0.1;
    OK(qfuse_program_from_operation(device, &RELU, &tuned, &relu));
    REQUIRE(cache_has_tuning() && gives(relu, 1, SQUARE, RECTIFIED));
}

static void handles_go_in_any_order(void) {
    for (int order = 0; order < 24; order++) {
        qfuse_device *own;
        qfuse_program *relu;
        OK(qfuse_device_create(&options, &own));
        OK(qfuse_program_from_operation(own, &RELU, NULL, &relu));
        Rig rig = rig_for(own, relu, SQUARE);
        int left[] = {0, 1, 2, 3};
        for (int count = 4, digits = order; count > 0; digits /= count--) {
            // Whatever can still run, does.
            if (relu && rig.stream && rig.buffer) OK(run(relu, rig));
            if (rig.stream && rig.buffer) REQUIRE(holds(rig, RECTIFIED));
            switch (left[digits % count]) {
                case 0: qfuse_device_destroy(own); break;
                case 1: qfuse_program_destroy(relu), relu = NULL; break;
                case 2: qfuse_stream_destroy(rig.stream), rig.stream = NULL; break;
                case 3: qfuse_buffer_destroy(rig.buffer), rig.buffer = NULL; break;
            }
            left[digits % count] = left[count - 1];
        }
    }
}

static void *fail_elsewhere(void *unused) {
    REQUIRE(strcmp(qfuse_last_error(), "") == 0);
    REFUSED("graph is null", qfuse_graph_create(NULL));
    return unused;
}

static void each_thread_has_its_own_error(void) {
    pthread_t other;
    REFUSED("stream is null", qfuse_stream_wait(NULL));
    REQUIRE(pthread_create(&other, NULL, fail_elsewhere, NULL) == 0 && pthread_join(other, NULL) == 0);
    REQUIRE(strcmp(qfuse_last_error(), "stream is null") == 0);
}

int main(int argc, char **argv) {
    const char *kinds[] = {"auto", "cuda", "intel", "cpu", "reference"};
    REQUIRE(argc == 2);
    while (strcmp(argv[1], kinds[options.kind]) != 0) REQUIRE(options.kind++ != QFUSE_REFERENCE);
    OK(qfuse_device_create(&options, &device));
    each_op_computes_what_it_names();
    for (int is_graph = 0; is_graph < 2; is_graph++) {
        norms_agree_with_plain_loops(is_graph);
        attention_agrees_with_plain_loops(is_graph);
        images_are_gathered_and_resampled(is_graph);
    }
    an_embedding_is_gathered();
    a_graph_quantizes_dynamically();
    bad_descriptions_are_refused();
    an_older_callers_struct_is_read();
    a_newer_callers_structs_are_read();
    bad_runs_are_refused();
    a_built_graph_is_fused();
    a_model_is_loaded();
    tuning_fills_the_cache();
    handles_go_in_any_order();
    each_thread_has_its_own_error();
    qfuse_device_destroy(device);
    puts("the contract holds");
}
