// The end of a residual block as one kernel, checked against plain loops.
//
//     cc client.c $(pkg-config --cflags --libs qfuse) -lm -o client && ./client [cuda|intel|cpu|reference]
#include <math.h>
#include <qfuse.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(call)                                      \
    do {                                                 \
        if ((call) != QFUSE_OK) {                        \
            fprintf(stderr, "%s\n", qfuse_last_error()); \
            exit(2);                                     \
        }                                                \
    } while (0)

enum { CHANNELS = 32, SIDE = 8, INPUT_ZERO_POINT = 128 };

// Powers of two, so that the plain loops round nowhere but at the end.
static const float INPUT_SCALE = 1.f / 64, RESIDUAL_SCALE = 1.f / 32, RESULT_SCALE = 1.f / 16;

static int8_t weights[CHANNELS][3][3][CHANNELS];
static float weight_scales[CHANNELS], bias[CHANNELS];
static uint8_t image[SIDE][SIDE][CHANNELS], residual[SIDE][SIDE][CHANNELS], result[SIDE][SIDE][CHANNELS];

static void fill(void *memory, size_t bytes) {
    for (size_t at = 0; at < bytes; at++) ((uint8_t *)memory)[at] = (uint8_t)(rand() >> 4);
}

static qfuse_program *prepare(const qfuse_device *device) {
    const qfuse_tensor nhwc = {
        .dtype = QFUSE_U8, .layout = QFUSE_CHANNELS_LAST, .rank = 4, .dims = {1, CHANNELS, SIDE, SIDE}};
    const qfuse_operand scales = {
        sizeof scales,
        {weight_scales, sizeof weight_scales, QFUSE_F32, .rank = 4, .dims = {CHANNELS, 1, 1, 1}},
        .is_constant = 1};
    const qfuse_quantization of_image = {sizeof of_image, .scale = INPUT_SCALE,
                                         .zero_point = INPUT_ZERO_POINT},
                             of_weights = {sizeof of_weights, .scales = &scales},
                             of_residual = {sizeof of_residual, .scale = RESIDUAL_SCALE},
                             of_result = {sizeof of_result, .scale = RESULT_SCALE};
    const qfuse_operand operands[] = {
        {sizeof *operands, nhwc, .quantization = &of_image},
        {sizeof *operands,
         {weights, sizeof weights, QFUSE_S8, QFUSE_CHANNELS_LAST, 4, .dims = {CHANNELS, CHANNELS, 3, 3}},
         .is_constant = 1,
         .quantization = &of_weights},
        {sizeof *operands, {bias, sizeof bias, QFUSE_F32, .rank = 1, .dims = {CHANNELS}}, .is_constant = 1},
    };
    const qfuse_operation conv = {
        sizeof conv,
        QFUSE_CONV,
        .operands = operands,
        .operand_count = 3,
        .post_ops = "add+relu",
        .arguments = &(qfuse_operand){sizeof(qfuse_operand), nhwc, .quantization = &of_residual},
        .argument_count = 1,
        .result = &(qfuse_operand){sizeof(qfuse_operand), nhwc, .quantization = &of_result},
        .pad_before = {1, 1},
        .pad_after = {1, 1},
    };
    qfuse_program *program;
    CHECK(qfuse_program_from_operation(device, &conv, NULL, &program));
    return program;
}

// An engine would bring its own memory and stream. This client has none, so it asks qfuse for them.
static void run(const qfuse_device *device, const qfuse_program *program) {
    qfuse_program_info info = {.struct_size = sizeof info};
    CHECK(qfuse_program_describe(program, &info));
    printf("%s", info.steps);

    qfuse_stream *stream;
    qfuse_buffer *buffers[4];
    qfuse_tensor inputs[] = {info.inputs[0], info.inputs[1]}, output = info.outputs[0];
    void *workspace;
    CHECK(qfuse_stream_create(device, &stream));
    CHECK(qfuse_buffer_create(device, inputs[0].bytes, &inputs[0].data, &buffers[0]));
    CHECK(qfuse_buffer_create(device, inputs[1].bytes, &inputs[1].data, &buffers[1]));
    CHECK(qfuse_buffer_create(device, output.bytes, &output.data, &buffers[2]));
    CHECK(qfuse_buffer_create(device, info.workspace_bytes, &workspace, &buffers[3]));

    CHECK(qfuse_stream_upload(stream, inputs[0].data, image, sizeof image));
    CHECK(qfuse_stream_upload(stream, inputs[1].data, residual, sizeof residual));
    CHECK(qfuse_program_run(program, stream, inputs, 2, &output, 1, workspace, info.workspace_bytes));
    CHECK(qfuse_stream_download(stream, result, output.data, sizeof result));

    for (int at = 0; at < 4; at++) qfuse_buffer_destroy(buffers[at]);
    qfuse_stream_destroy(stream);
}

static uint8_t expected(int row, int column, int filter) {
    int32_t sum = 0;
    for (int y = row - 1; y <= row + 1; y++)
        for (int x = column - 1; x <= column + 1; x++) {
            if (y < 0 || y >= SIDE || x < 0 || x >= SIDE) continue;
            const int8_t *tap = weights[filter][y - row + 1][x - column + 1];
            for (int channel = 0; channel < CHANNELS; channel++)
                sum += (image[y][x][channel] - INPUT_ZERO_POINT) * tap[channel];
        }
    float real = sum * INPUT_SCALE * weight_scales[filter] + bias[filter];
    real += residual[row][column][filter] * RESIDUAL_SCALE;
    return (uint8_t)fminf(nearbyintf(fmaxf(real, 0) / RESULT_SCALE), 255);
}

int main(int argc, char **argv) {
    const char *kinds[] = {"auto", "cuda", "intel", "cpu", "reference"};
    qfuse_device_options options = {.struct_size = sizeof options};
    while (argc > 1 && strcmp(argv[1], kinds[options.kind]) != 0)
        if (options.kind++ == QFUSE_REFERENCE) {
            fprintf(stderr, "unknown device %s\n", argv[1]);
            return 2;
        }

    fill(weights, sizeof weights);
    fill(image, sizeof image);
    fill(residual, sizeof residual);
    for (int filter = 0; filter < CHANNELS; filter++) {
        weight_scales[filter] = 1.f / (256 << filter % 3);
        bias[filter] = filter / 8.f - 2;
    }

    qfuse_device *device;
    qfuse_device_info info = {.struct_size = sizeof info};
    CHECK(qfuse_device_create(&options, &device));
    CHECK(qfuse_device_describe(device, &info));
    printf("%sqfuse %s on %s\n", info.passed_over, qfuse_version(), info.description);
    qfuse_program *program = prepare(device);
    run(device, program);
    qfuse_program_destroy(program);
    qfuse_device_destroy(device);

    int wrong = 0;
    for (int row = 0; row < SIDE; row++)
        for (int column = 0; column < SIDE; column++)
            for (int filter = 0; filter < CHANNELS; filter++)
                wrong += result[row][column][filter] != expected(row, column, filter);
    printf("%d of %zu values differ from plain loops\n", wrong, sizeof result);
    return wrong != 0;
}
