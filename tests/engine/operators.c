// Each op, against values on paper or plain loops, on the device that the argument names.
#include <math.h>

#include "support.h"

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
    RunArgs args = args_for(device, program, input);
    float result[256];
    OK(run(program, args));
    OK(qfuse_stream_download(args.stream, result, args.output.data, args.output.bytes));
    int is_right = 1;
    for (size_t at = 0; at < args.output.bytes / sizeof *result; at++)
        is_right &= fabs(result[at] - expected[at]) < 1e-5;
    release(args);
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
            for (int d = 0; d < SIZE; d++)
                expected[row * SIZE + d] -= weights[k] / total * share[k] * value[k][d];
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
    RunArgs args = args_for(device, program, (int64_t[]){0, 3});
    REQUIRE(run(program, args) == QFUSE_INVALID || qfuse_stream_wait(args.stream) == QFUSE_INVALID);
    release(args);
    qfuse_program_destroy(program);
}

static void images_are_gathered_and_resampled(int is_graph) {
    int32_t rows[] = {1, -1}, columns[] = {1, 0, 0, 1, 1, 1};
    float weights[] = {0, 1, 0.5, 0.5, 1, 0};
    const qfuse_operation *gather =
        OPERATION(QFUSE_GATHER, LIST(IMAGE, CONSTANT(QFUSE_S32, columns, 1, 1, 1, 6)),
                  RESULT(.tensor = TENSOR(QFUSE_F32, 1, 1, 2, 6)), .axis = 3);
    const float gathered[] = {-2, 1, 1, -2, -2, -2, 6, 3, 3, 6, 6, 6};
    REQUIRE(gives(prepared_as(is_graph, gather), 1, SQUARE, gathered));

    // The second row and then padding, each with a mean between its two columns.
    qfuse_operand operands[] = {IMAGE, CONSTANT(QFUSE_S32, rows, 2, 1), CONSTANT(QFUSE_S32, columns, 3, 2),
                                CONSTANT(QFUSE_F32, weights, 3, 2)};
    qfuse_operation *resample = OPERATION(QFUSE_RESAMPLE, operands, COUNT(operands), .axis = 2, .fill = 9,
                                          RESULT(.tensor = TENSOR(QFUSE_F32, 1, 1, 2, 3)));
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
    qfuse_operand x = OPERAND(.value = 0), scale = x, zero = x;
    qfuse_quantization steps = {sizeof steps, .scales = &scale};
    qfuse_graph *graph;
    qfuse_value y;
    OK(qfuse_graph_create(&graph));
    OK(qfuse_graph_input(graph, "x", &IMAGE.tensor, &x.value));
#define NODE(value, ...) OK(qfuse_graph_operation(graph, NULL, OPERATION(__VA_ARGS__), &value))
    NODE(scale.value, QFUSE_DYNAMIC_SCALE, &x, 1, .result = &number);
    NODE(zero.value, QFUSE_DYNAMIC_ZERO_POINT, &x, 1, RESULT(.tensor = TENSOR(QFUSE_U8, 1, 1, 1, 1)));
    steps.zero_points = &zero;
    NODE(y, QFUSE_POINTWISE, &x, 1, RESULT(TENSOR(QFUSE_U8, 1, 1, 2, 2), .quantization = &steps));
    OK(qfuse_graph_output(graph, "y", y));
    qfuse_program *program;
    OK(qfuse_program_from_graph(device, graph, NULL, &program));
    qfuse_graph_destroy(graph);
    REQUIRE(gives(program, 1, SQUARE, (uint8_t[]){96, 0, 160, 255}));
}

static void an_output_may_be_listed_twice(void) {
    qfuse_operand x = OPERAND(.value = 0);
    qfuse_graph *graph;
    qfuse_value y;
    qfuse_program *program;
    OK(qfuse_graph_create(&graph));
    OK(qfuse_graph_input(graph, "x", &IMAGE.tensor, &x.value));
    NODE(y, QFUSE_POINTWISE, &x, 1, "neg", .result = &IMAGE);
    for (int listed = 0; listed < 2; listed++) OK(qfuse_graph_output(graph, "y", y));
    OK(qfuse_program_from_graph(device, graph, NULL, &program));
    qfuse_graph_destroy(graph);
    qfuse_program_info info = {.struct_size = sizeof info};
    OK(qfuse_program_describe(program, &info));
    REQUIRE(info.output_count == 2 && !strcmp(info.output_names[0], "y") && !strcmp(info.output_names[1], "y"));

    qfuse_program *one_output = prepared(OPERATION(QFUSE_POINTWISE, &IMAGE, 1, "neg", .result = &IMAGE));
    RunArgs args = args_for(device, one_output, SQUARE);
    qfuse_tensor outputs[] = {args.output, args.output};
    outputs[1].data = (char *)outputs[0].data + 256;
    OK(qfuse_program_run(program, args.stream, &args.input, 1, outputs, 2, args.workspace, args.workspace_bytes));
    for (int listed = 0; listed < 2; listed++) {
        args.output = outputs[listed];
        REQUIRE(holds(args, (float[]){-1, 2, -3, -6}));
    }
    release(args);
    qfuse_program_destroy(one_output);
    qfuse_program_destroy(program);
}

int main(int argc, char **argv) {
    open_device(argc, argv);
    each_op_computes_what_it_names();
    for (int is_graph = 0; is_graph < 2; is_graph++) {
        norms_agree_with_plain_loops(is_graph);
        attention_agrees_with_plain_loops(is_graph);
        images_are_gathered_and_resampled(is_graph);
    }
    an_embedding_is_gathered();
    a_graph_quantizes_dynamically();
    an_output_may_be_listed_twice();
    qfuse_device_destroy(device);
    puts("each op computes what it names");
}
