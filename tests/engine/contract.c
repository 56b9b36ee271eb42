// What qfuse.h promises, on the device that the argument names. QFUSE_CACHE_DIR names an empty folder.
#include <pthread.h>
#include <unistd.h>

#include "support.h"

static const float RECTIFIED[] = {1, 0, 3, 6};
static const qfuse_operation RELU = {sizeof RELU, QFUSE_POINTWISE, &IMAGE, 1, "relu", .result = &IMAGE};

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
    RunArgs good = args_for(device, relu, SQUARE), args;
#define MISRUN(cause, change) \
    args = good, change;       \
    REFUSED(cause, run(relu, args))
    MISRUN("stream is null", args.stream = NULL);
    MISRUN("input 0: the pointer is null", args.input.data = NULL);
    MISRUN("output 0: it has 15 bytes", args.output.bytes = 15);
    MISRUN("was described", args.input.dims[3] = 1);
    MISRUN("was described", args.output.dtype = QFUSE_S32);
    MISRUN("not aligned", args.input.data = (char *)args.input.data + 1);
    MISRUN("overlaps", args.output.data = args.input.data);
    if (options.kind == QFUSE_CUDA) {
        MISRUN("in host memory", args.input.data = (void *)SQUARE);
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
    RunArgs good = args_for(device, program, images), args = good;
    args.workspace_bytes--;
    REFUSED("the workspace has", run(program, args));
    args = good, args.workspace = NULL;
    REFUSED("the workspace: the pointer is null", run(program, args));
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
        RunArgs args = args_for(own, relu, SQUARE);
        int left[] = {0, 1, 2, 3};
        for (int count = 4, digits = order; count > 0; digits /= count--) {
            // Whatever can still run, does.
            if (relu && args.stream && args.buffer) OK(run(relu, args));
            if (args.stream && args.buffer) REQUIRE(holds(args, RECTIFIED));
            switch (left[digits % count]) {
                case 0: qfuse_device_destroy(own); break;
                case 1: qfuse_program_destroy(relu), relu = NULL; break;
                case 2: qfuse_stream_destroy(args.stream), args.stream = NULL; break;
                case 3: qfuse_buffer_destroy(args.buffer), args.buffer = NULL; break;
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
    open_device(argc, argv);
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
