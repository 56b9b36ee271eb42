// A session, on the device that the argument names. A program made for each shape gives the expected values.
#include <pthread.h>

#include "support.h"

enum { MAX_BATCH = 4, THREADS = 3 };

static const char *const NAMES[] = {"image"};
static const qfuse_model DIGITS = {sizeof DIGITS, .path = "assets/digits.onnx"};
static float images[MAX_BATCH][8][8], expected[MAX_BATCH][10];
static qfuse_session *session;

static qfuse_tensor batch_of(size_t batch) {
    return (qfuse_tensor){images, batch * sizeof *images, QFUSE_F32, .rank = 4, .dims = {batch, 1, 8, 8}};
}

static void work_out_the_expected_scores(void) {
    for (int image = 0; image < MAX_BATCH; image++) {
        for (int row = 0; row < 8; row++) images[image][row][2 + image] = images[image][image][row] = 1;
    }
    qfuse_model model = DIGITS;
    model.dim_names = (const char *[]){"batch"}, model.dim_lengths = (size_t[]){MAX_BATCH}, model.dim_count = 1;
    REFUSED("dim_count must be 0", qfuse_session_create(device, &model, NULL, &session));
    qfuse_graph *graph;
    qfuse_program *program;
    OK(qfuse_graph_load(&model, &graph));
    OK(qfuse_program_from_graph(device, graph, NULL, &program));
    RunArgs args = args_for(device, program, images);
    OK(run(program, args));
    OK(qfuse_stream_download(args.stream, expected, args.output.data, sizeof expected));
    REQUIRE(memcmp(expected[0], expected[1], sizeof *expected) != 0);
    release(args), qfuse_program_destroy(program), qfuse_graph_destroy(graph);
}

static void the_model_is_described(void) {
    qfuse_session_info info = {.struct_size = sizeof info};
    OK(qfuse_session_describe(session, &info));
    REQUIRE(info.input_count == 1 && info.output_count == 1 && strcmp(info.output_names[0], "logits") == 0);
    const qfuse_session_input *input = info.inputs;
    REQUIRE(strcmp(input->name, "image") == 0 && input->dtype == QFUSE_F32 && input->has_shape);
    REQUIRE(input->rank == 4 && strcmp(input->dim_names[0], "batch") == 0 && input->dims[0] == 0);
    REQUIRE(input->dim_names[3] == NULL && input->dims[3] == 8);
    qfuse_device_info own = {.struct_size = sizeof own};
    OK(qfuse_device_describe(info.device, &own));
    REQUIRE(own.kind == options.kind);

    qfuse_tensor shape = TENSOR(QFUSE_F32, 3, 1, 8, 8), output;
    OK(qfuse_session_describe_outputs(session, NULL, NAMES, &shape, 1, &output, 1));
    REQUIRE(output.dtype == QFUSE_F32 && output.rank == 2 && output.dims[0] == 3 && output.dims[1] == 10);
    REQUIRE(output.bytes == 3 * sizeof *expected && output.data == NULL);
    OK(qfuse_session_prepare(session, NULL, NULL, &shape, 1));
}

static void *run_on_the_host(void *unused) {
    for (size_t batch = MAX_BATCH; batch > 0; batch--) {
        float scores[MAX_BATCH][10];
        qfuse_tensor input = batch_of(batch), output;
        OK(qfuse_session_describe_outputs(session, NULL, NAMES, &input, 1, &output, 1));
        output.data = scores;
        OK(qfuse_session_run(session, NAMES, &input, 1, &output, 1));
        REQUIRE(memcmp(scores, expected, output.bytes) == 0);
    }
    return unused;
}

static void threads_share_it(void) {
    pthread_t threads[THREADS];
    for (int at = 0; at < THREADS; at++) REQUIRE(pthread_create(&threads[at], NULL, run_on_the_host, NULL) == 0);
    for (int at = 0; at < THREADS; at++) REQUIRE(pthread_join(threads[at], NULL) == 0);
}

// One shape recurs, so a GPU replays it, while its addresses change.
static void it_runs_on_the_callers_memory(void) {
    enum { RUNS = 6, SLOT = 1024 };
    RunArgs args;
    void *memory;
    OK(qfuse_stream_create(device, &args.stream));
    OK(qfuse_buffer_create(device, 2 * RUNS * SLOT, &memory, &args.buffer));
    for (int at = 0; at < RUNS; at++) {
        args.input = batch_of(2), args.input.data = (char *)memory + 2 * at * SLOT;
        OK(qfuse_stream_upload(args.stream, args.input.data, images[at % 3], args.input.bytes));
        OK(qfuse_session_describe_outputs(session, args.stream, NULL, &args.input, 1, &args.output, 1));
        args.output.data = (char *)args.input.data + SLOT;
        OK(qfuse_session_run_on(session, args.stream, NULL, &args.input, 1, &args.output, 1));
        REQUIRE(holds(args, expected[at % 3]));
    }
    args.output.dims[0] = 1;
    REFUSED("\"logits\"", qfuse_session_run_on(session, args.stream, NULL, &args.input, 1, &args.output, 1));
    args.output.dims[0] = 2, args.output.data = args.input.data;
    REFUSED("overlaps", qfuse_session_run_on(session, args.stream, NULL, &args.input, 1, &args.output, 1));
    REFUSED("stream is null", qfuse_session_run_on(session, NULL, NULL, &args.input, 1, &args.output, 1));
    release(args);
}

static void bad_requests_are_refused(void) {
    float scores[2][10];
    qfuse_tensor input, output;
    const char *name;
#define SPOILED(cause, change)                                                                         \
    input = batch_of(2), name = "image";                                                               \
    output = (qfuse_tensor){scores, sizeof scores, QFUSE_F32, .rank = 2, .dims = {2, 10}}, change; \
    REFUSED(cause, qfuse_session_run(session, &name, &input, 1, &output, 1))
    SPOILED("there is no input \"picture\"; the model expects image f32[batch, 1, 8, 8]", name = "picture");
    SPOILED("name is null", name = NULL);
    SPOILED("\"image\" has the type s32", input.dtype = QFUSE_S32);
    SPOILED("expects image f32[batch, 1, 8, 8]", input.rank = 3);
    SPOILED("input \"image\": it has 4 bytes", input.bytes = 4);
    SPOILED("output \"logits\": it has 4 bytes", output.bytes = 4);
    SPOILED("but these inputs give", output.dims[0] = 1);
    SPOILED("null", output.data = NULL);
    REFUSED("0 inputs were given for 1", qfuse_session_run(session, NULL, NULL, 0, &output, 1));
    REFUSED("is missing", qfuse_session_run(session, NAMES, NULL, 0, &output, 1));
    REFUSED("0 outputs were given for 1", qfuse_session_run(session, NAMES, &input, 1, NULL, 0));
    REFUSED("outputs is null", qfuse_session_describe_outputs(session, NULL, NAMES, &input, 1, NULL, 1));
    REFUSED("session is null", qfuse_session_prepare(NULL, NULL, NAMES, &input, 1));
}

static void a_model_is_opened_from_memory(void) {
    static char bytes[1 << 20];
    FILE *file = fopen(DIGITS.path, "rb");
    REQUIRE(file != NULL);
    qfuse_model model = {sizeof model, .data = bytes, .bytes = fread(bytes, 1, sizeof bytes, file)};
    fclose(file);
    qfuse_session_options settings = {sizeof settings, .cached_shapes = 1, .plan_each_shape = 1};
    OK(qfuse_session_create(device, &model, &settings, &session));
    memset(bytes, 0, sizeof bytes);
    run_on_the_host(NULL);
    qfuse_session_destroy(session);
    REFUSED("not an ONNX model", qfuse_session_create(NULL, &model, NULL, &session));
    REQUIRE(session == NULL);
}

static void a_cache_is_kept(void) {
    // An ONNX model: present_0 = Concat(past_0, x) and y = ReduceSum(present_0), on columns of floats.
    static const char RUNNING_SUM[] =
        "\072\215\001\012\053\012\006past_\060\012\001x\022\011present_\060\042\006Concat\052\013\012\004axis\030"
        "\000\240\001\002\012\031\012\011present_\060\022\001y\042\011ReduceSum\022\000Z\031\012\006past_\060\022"
        "\017\012\015\010\001\022\011\012\003\022\001p\012\002\010\001Z\024\012\001x\022\017\012\015\010\001\022"
        "\011\012\003\022\001n\012\002\010\001b\003\012\001yb\013\012\011present_\060B\002\020\021";
    qfuse_model model = {sizeof model, .data = RUNNING_SUM, .bytes = sizeof RUNNING_SUM - 1};
    qfuse_kv_cache *cache;
    OK(qfuse_session_create(device, &model, NULL, &session));
    OK(qfuse_kv_cache_create(session, 1, 5, &cache));
    const char *names[] = {"x"};
    float values[] = {1, 10};
    qfuse_tensor x = {values, sizeof values, QFUSE_F32, .rank = 2, .dims = {2, 1}}, y;
    for (int run = 1; run <= 2; run++) {
        OK(qfuse_session_run_cached(session, cache, names, &x, 1, &y, 1));
        REQUIRE(y.bytes == sizeof(float) && *(float *)y.data == 11.0f * (float)run);
    }
    REFUSED("the cache is full", qfuse_session_run_cached(session, cache, names, &x, 1, &y, 1));
    REFUSED("2 outputs were given for 1", qfuse_session_run_cached(session, cache, names, &x, 1, &y, 2));
    size_t length;
    OK(qfuse_kv_cache_length(cache, &length));
    REQUIRE(length == 4);
    OK(qfuse_kv_cache_clear(cache));
    OK(qfuse_session_run_cached(session, cache, names, &x, 1, &y, 1));
    REQUIRE(*(float *)y.data == 11.0f);
    qfuse_session_destroy(session), qfuse_kv_cache_destroy(cache);
}

int main(int argc, char **argv) {
    open_device(argc, argv);
    work_out_the_expected_scores();
    OK(qfuse_session_create(device, &DIGITS, NULL, &session));
    the_model_is_described();
    bad_requests_are_refused();
    threads_share_it();
    it_runs_on_the_callers_memory();
    qfuse_session_destroy(session);
    a_model_is_opened_from_memory();
    a_cache_is_kept();
    qfuse_session_destroy(NULL);
    qfuse_device_destroy(device);
    puts("the session takes any shape");
}
