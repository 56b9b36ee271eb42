// qfuse: fused, exact int8 operators. docs/engines.md is the guide.
//
// - A handle belongs to the caller until its qfuse_*_destroy, which also takes null. Each handle keeps what it needs
//   alive, so they may be destroyed in any order. A call that fails to make one leaves null in its place.
// - Any thread may use any handle, also while others do. Nothing may use a handle during or after its destruction.
// - Every other pointer is borrowed for the call alone, except the memory of a run. It is null, which is an error
//   unless its comment allows it, or it points to what its type and its count say. Strings end in NUL.
// - A struct that starts with struct_size can grow. Fill it with zeros, set struct_size to its sizeof, and then set
//   the fields that matter.

#ifndef QFUSE_H
#define QFUSE_H

// scripts/header.sh generates this file from src/capi/.

#include <stddef.h>
#include <stdint.h>

// The most axes that a tensor can have.
#define QFUSE_MAX_RANK 8

// The outcome of a call. `qfuse_last_error` gives the cause of a failure.
typedef enum qfuse_status {
    QFUSE_OK = 0,
    // The arguments, the model or the file are wrong.
    QFUSE_INVALID = 1,
    // The request is sound, but qfuse or this device has no way to run it.
    QFUSE_UNSUPPORTED = 2,
    // A driver, a library or a device is missing.
    QFUSE_UNAVAILABLE = 3,
    // Memory ran out. Smaller work still runs.
    QFUSE_OUT_OF_MEMORY = 4,
    // A driver or a library failed.
    QFUSE_DEVICE_FAILED = 5,
    // A fault in qfuse itself.
    QFUSE_INTERNAL = 6,
} qfuse_status;

// A family of devices.
typedef enum qfuse_device_kind {
    // The first that is present of CUDA, Intel, a Vulkan GPU and the processor.
    QFUSE_AUTO = 0,
    // An NVIDIA GPU, in its primary context.
    QFUSE_CUDA = 1,
    // An Intel GPU, through oneDNN.
    QFUSE_INTEL = 2,
    // The processor, through oneDNN.
    QFUSE_CPU = 3,
    // Plain, slow loops that define the right answer.
    QFUSE_REFERENCE = 4,
    // A GPU of any maker, through Vulkan.
    QFUSE_VULKAN = 5,
} qfuse_device_kind;

// The type of a tensor's elements.
typedef enum qfuse_dtype {
    // Not stated, which only an option may be.
    QFUSE_NO_DTYPE = 0,
    QFUSE_S8 = 1,
    QFUSE_U8 = 2,
    QFUSE_S32 = 3,
    QFUSE_S64 = 4,
    // One byte that holds 0 or 1.
    QFUSE_BOOL = 5,
    QFUSE_F16 = 6,
    QFUSE_BF16 = 7,
    QFUSE_F32 = 8,
} qfuse_dtype;

// How a tensor lies in memory.
typedef enum qfuse_layout {
    // Dense, with the last axis the fastest.
    QFUSE_ROW_MAJOR = 0,
    // Dense, with axis 1 the fastest: NHWC memory for [N, C, H, W].
    QFUSE_CHANNELS_LAST = 1,
    // As `strides` says.
    QFUSE_STRIDED = 2,
} qfuse_layout;

// What gives each element of the result its first value, and the operands that it takes.
typedef enum qfuse_op {
    // A source [N, C, H, W], weights [O, C / groups, KH, KW], and perhaps a bias [O].
    QFUSE_CONV = 1,
    // A source [.., M, K], weights [K, N] or [.., K, N], and perhaps a bias [N].
    QFUSE_LINEAR = 2,
    // A source that broadcasts to the result. Without post-ops this quantizes, dequantizes, casts or reorders.
    QFUSE_POINTWISE = 3,
    // A source [N, C, H, W], as for the next two.
    QFUSE_POOL_MAX = 4,
    QFUSE_POOL_AVERAGE = 5,
    QFUSE_POOL_AVERAGE_WITH_PADDING = 6,
    // A source that is reduced over the axes where the result has length 1, as for the next three.
    QFUSE_REDUCE_MEAN = 7,
    QFUSE_REDUCE_SUM = 8,
    QFUSE_REDUCE_MAX = 9,
    QFUSE_REDUCE_MIN = 10,
    // A source, and an `axis`.
    QFUSE_SOFTMAX = 11,
    // Any number of sources, joined along `axis`.
    QFUSE_CONCAT = 12,
    // A source whose last axis is normalized with `epsilon`, as for the next. A gain and a bias are "mul+add".
    QFUSE_LAYER_NORM = 13,
    QFUSE_RMS_NORM = 14,
    // A source, and s32 or s64 indices into its `axis`. Both have the result's rank, and broadcast along the other
    // axes: an embedding is a table [1, V, H] with indices [B, S, 1] into axis 1. A negative index counts from the
    // end. One outside the axis fails the run, or on a GPU the stream's next wait.
    QFUSE_GATHER = 15,
    // A query [.., Q, D], a key [.., D, K] and a value [.., K, E], then the tensors that `scores` and
    // `probabilities` read, which broadcast to [.., Q, K]. Nothing but `scores` scales the scores.
    QFUSE_ATTENTION = 16,
    // A source, then for `axis` and any axes after it in turn, constant s32 indices [length, taps] and perhaps f32
    // weights of that shape. Position i is the sum over t of weights[i, t] * source[indices[i, t]]. Without weights
    // there is one tap. This resizes, pads, tiles and reverses.
    QFUSE_RESAMPLE = 17,
    // A source of floats, as for the next. The result is one f32 in the source's rank: the scale that ONNX's
    // DynamicQuantizeLinear chooses for it.
    QFUSE_DYNAMIC_SCALE = 18,
    // The u8 zero point that goes with that scale.
    QFUSE_DYNAMIC_ZERO_POINT = 19,
} qfuse_op;

// Another way to index a value, and the numbers that it takes.
typedef enum qfuse_view {
    // The new shape.
    QFUSE_RESHAPE = 1,
    // For each axis of the result, the source's.
    QFUSE_TRANSPOSE = 2,
    // The axis, the first position, the number of positions, and the step.
    QFUSE_SLICE = 3,
    // The shape to broadcast to.
    QFUSE_EXPAND = 4,
} qfuse_view;

// Memory on a device, for a caller that has no allocator of its own there.
typedef struct qfuse_buffer qfuse_buffer;

// Something that runs programs.
typedef struct qfuse_device qfuse_device;

// A network as an exporter writes it, before fusion. Its shapes are static, and its values row-major.
typedef struct qfuse_graph qfuse_graph;

// The keys and values of the tokens that a decoder has seen. Each conversation needs its own.
typedef struct qfuse_kv_cache qfuse_kv_cache;

// An operation or a graph, compiled and packed for one device. It never changes.
typedef struct qfuse_program qfuse_program;

// An ONNX model on a device, which runs on inputs of any shape.
//
// Its calls take a tensor for each input. `names` says which is which; if it is null, they are in the model's order.
typedef struct qfuse_session qfuse_session;

// A device's queue of work, which runs in order. Threads that share one take turns.
typedef struct qfuse_stream qfuse_stream;

// Which device to open.
typedef struct qfuse_device_options {
    size_t struct_size;
    enum qfuse_device_kind kind;
    // For `QFUSE_CUDA`: the GPU, as CUDA numbers them. For `QFUSE_VULKAN`: as `qfuse devices` does.
    size_t ordinal;
    // For `QFUSE_CPU`: the threads that a run uses. 0 is OpenMP's default number.
    size_t threads;
} qfuse_device_options;

// What `qfuse_device_describe` tells.
typedef struct qfuse_device_info {
    size_t struct_size;
    enum qfuse_device_kind kind;
    // The hardware and the versions of the libraries that drive it.
    const char *description;
    // A line for each device that `QFUSE_AUTO` passed over, with the reason.
    const char *passed_over;
} qfuse_device_info;

// An ONNX model, in a file or in memory.
typedef struct qfuse_model {
    size_t struct_size;
    // Null for a model in memory, which cannot have external data.
    const char *path;
    const void *data;
    size_t bytes;
    // Symbolic dimensions, such as "batch". Those that are not named are 1. A session takes none.
    const char *const *dim_names;
    const size_t *dim_lengths;
    size_t dim_count;
} qfuse_model;

// A description, and the memory that it describes where a call needs that. This struct never grows.
typedef struct qfuse_tensor {
    // The first element. It may be null if there is none.
    void *data;
    // The bytes at `data`: at least those from the first element to the end of the last.
    size_t bytes;
    enum qfuse_dtype dtype;
    enum qfuse_layout layout;
    size_t rank;
    // In logical order, whatever the layout: an image is [N, C, H, W].
    size_t dims[QFUSE_MAX_RANK];
    // In elements. Only `QFUSE_STRIDED` reads them.
    size_t strides[QFUSE_MAX_RANK];
    // What `data` will be a multiple of. 0 is 16, which the fastest GPU kernels need.
    size_t alignment;
} qfuse_tensor;

// A tensor in one graph. 0 is none.
typedef uint32_t qfuse_value;

// What stored integers mean: real = (stored - zero_point) * scale.
typedef struct qfuse_quantization {
    size_t struct_size;
    float scale;
    int32_t zero_point;
    // If not null, it replaces `scale`: f32 of the operand's rank that broadcasts to it, such as [O, 1, 1, 1].
    const struct qfuse_operand *scales;
    // If not null, it replaces `zero_point` in the same way. It has the operand's type.
    const struct qfuse_operand *zero_points;
} qfuse_quantization;

// A tensor that an operation reads or writes.
typedef struct qfuse_operand {
    size_t struct_size;
    // Only a constant's `data` and `bytes` are read.
    struct qfuse_tensor tensor;
    // If not 0, the elements are copied from host memory during the call, and packed. Otherwise each run brings them.
    uint32_t is_constant;
    // In a graph, what an operand that is not a constant reads. `tensor` is then ignored.
    qfuse_value value;
    // Null for floats, and for integers that stand for themselves.
    const struct qfuse_quantization *quantization;
} qfuse_operand;

// An op, a chain of post-ops, and the result that stores them. Pairs are [height, width].
typedef struct qfuse_operation {
    size_t struct_size;
    enum qfuse_op op;
    const struct qfuse_operand *operands;
    size_t operand_count;
    // Null, or a chain as in problem strings: "add+relu", "clip:0:6", "requantize:u8:0.05:128+sum".
    const char *post_ops;
    // The tensors that the chain reads, in order. Each broadcasts to the result.
    const struct qfuse_operand *arguments;
    size_t argument_count;
    const struct qfuse_operand *result;
    // How "sum" reads what the result's memory held. Null is the result's own quantization.
    const struct qfuse_quantization *old_quantization;
    // A pooling's window. A convolution's is that of its weights.
    size_t kernel[2];
    // 0 stands for 1, here and in `dilation` and `groups`.
    size_t stride[2];
    size_t dilation[2];
    size_t pad_before[2];
    size_t pad_after[2];
    size_t groups;
    size_t axis;
    // Null, or a unary function such as "silu". The rows y of a linear or pointwise op then have 2N elements, and
    // the chain starts from gate(y[:N]) * y[N:]. "narrow:bf16+silu" first rounds all of a linear op's y.
    const char *gate;
    // Null, or attention's chain before the softmax, such as "mul:0.125+add" for a scale and a mask.
    const char *scores;
    // Null, or its chain after the softmax, such as "narrow:f16".
    const char *probabilities;
    // What a norm adds to the mean square. It has no default: 0 adds nothing.
    float epsilon;
    // The real value that a resampling reads at an index outside its source.
    float fill;
} qfuse_operation;

// How a program is prepared.
typedef struct qfuse_program_options {
    size_t struct_size;
    // For a graph: if not 0, each pointwise operation keeps a kernel of its own. This is the baseline.
    uint32_t no_fuse;
    // For a graph: the float type in which f32 values are stored between kernels.
    enum qfuse_dtype float_type;
    // If not 0, kernels are first measured for about this long, unless the cache holds a search as long. What
    // tuning has found is used either way.
    double tune_seconds;
} qfuse_program_options;

// What `qfuse_program_describe` tells.
typedef struct qfuse_program_info {
    size_t struct_size;
    // What each run is given. Each has the `bytes` that it needs: copy it, and set `data`.
    const struct qfuse_tensor *inputs;
    const char *const *input_names;
    size_t input_count;
    // What each run writes.
    const struct qfuse_tensor *outputs;
    const char *const *output_names;
    size_t output_count;
    // The scratch memory that a run needs on the device. It may be 0.
    size_t workspace_bytes;
    // A line for each kernel: what it computes, and the code that runs.
    const char *steps;
    size_t step_count;
} qfuse_program_info;

// How a session is opened.
typedef struct qfuse_session_options {
    size_t struct_size;
    // If not 0, each pointwise operation keeps a kernel of its own. This is the baseline.
    uint32_t no_fuse;
    // The float type in which f32 values are stored between kernels.
    enum qfuse_dtype float_type;
    // The number of shapes whose kernels and launch arguments are kept. 0 is 64.
    size_t cached_shapes;
    // If not 0, the first run of each shape waits for its fastest kernels. This suits a program with one shape.
    size_t plan_each_shape;
} qfuse_session_options;

// An input as the model declares it. This struct never grows.
typedef struct qfuse_session_input {
    const char *name;
    enum qfuse_dtype dtype;
    // 0 if the model does not declare a shape, so that any is accepted.
    uint32_t has_shape;
    size_t rank;
    // The length of each fixed axis, and 0 for each open one.
    size_t dims[QFUSE_MAX_RANK];
    // The name of each open axis, and null for each fixed one. Axes with the same name take the same length.
    const char *dim_names[QFUSE_MAX_RANK];
} qfuse_session_input;

// What `qfuse_session_describe` tells.
typedef struct qfuse_session_info {
    size_t struct_size;
    // The session's device, on which the caller can make streams and buffers. It belongs to the session.
    const struct qfuse_device *device;
    const struct qfuse_session_input *inputs;
    size_t input_count;
    // In the order in which runs write them.
    const char *const *output_names;
    size_t output_count;
} qfuse_session_info;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Opens a device, or says what is missing. Null options open the best one.
enum qfuse_status qfuse_device_create(const struct qfuse_device_options *options,
                                      struct qfuse_device **device);

// Fills `info`, whose `struct_size` the caller has set. Its strings live as long as the handle.
enum qfuse_status qfuse_device_describe(const struct qfuse_device *device, struct qfuse_device_info *info);

void qfuse_device_destroy(struct qfuse_device *device);

// Makes a new stream.
enum qfuse_status qfuse_stream_create(const struct qfuse_device *device, struct qfuse_stream **stream);

// Wraps the caller's `CUstream` or `cudaStream_t`, which must be in the device's primary context and stay alive
// while the handle is used. Null is the legacy default stream. Destroying the handle leaves the stream alone.
enum qfuse_status qfuse_stream_borrow_cuda(const struct qfuse_device *device,
                                           void *cuda_stream,
                                           struct qfuse_stream **stream);

// Waits for the queued work, and reports its faults.
enum qfuse_status qfuse_stream_wait(const struct qfuse_stream *stream);

// Copies from the host to the device after the queued work, and returns when `from` has been read.
enum qfuse_status qfuse_stream_upload(const struct qfuse_stream *stream,
                                      void *to,
                                      const void *from,
                                      size_t bytes);

// Waits for the queued work, then copies from the device to the host.
enum qfuse_status qfuse_stream_download(const struct qfuse_stream *stream,
                                        void *to,
                                        const void *from,
                                        size_t bytes);

// Work that is already queued still runs.
void qfuse_stream_destroy(struct qfuse_stream *stream);

// Allocates zeroed memory that is aligned to 64 bytes, and gives its address on the device in `data`.
enum qfuse_status qfuse_buffer_create(const struct qfuse_device *device,
                                      size_t bytes,
                                      void **data,
                                      struct qfuse_buffer **buffer);

// Waits for the work queued on the memory, and frees it.
void qfuse_buffer_destroy(struct qfuse_buffer *buffer);

// Makes an empty graph.
enum qfuse_status qfuse_graph_create(struct qfuse_graph **graph);

// Imports a model. Nothing can be added to its graph.
enum qfuse_status qfuse_graph_load(const struct qfuse_model *model, struct qfuse_graph **graph);

// Adds a row-major tensor that each run is given.
enum qfuse_status qfuse_graph_input(struct qfuse_graph *graph,
                                    const char *name,
                                    const struct qfuse_tensor *tensor,
                                    qfuse_value *value);

// Adds an operation, whose result is row-major. `name`, which may be null, names it in errors and in `steps`.
enum qfuse_status qfuse_graph_operation(struct qfuse_graph *graph,
                                        const char *name,
                                        const struct qfuse_operation *operation,
                                        qfuse_value *value);

// Adds a view of `source`, which computes nothing.
enum qfuse_status qfuse_graph_view(struct qfuse_graph *graph,
                                   qfuse_value source,
                                   enum qfuse_view view,
                                   const size_t *numbers,
                                   size_t count,
                                   qfuse_value *value);

// Makes a value one of the graph's results.
enum qfuse_status qfuse_graph_output(struct qfuse_graph *graph, const char *name, qfuse_value value);

void qfuse_graph_destroy(struct qfuse_graph *graph);

// Makes an empty cache for `batch` sequences of up to `capacity` tokens each. It stands for each input
// `past_key_values.X` of the session's model, and for the output `present.X`.
enum qfuse_status qfuse_kv_cache_create(const struct qfuse_session *session,
                                        size_t batch,
                                        size_t capacity,
                                        struct qfuse_kv_cache **cache);

// Runs on host memory, with the past taken from `cache` and the present left there.
//
// `inputs` are the model's other inputs, and `names` must not be null. `outputs` is filled with its other outputs, in
// order. Their memory belongs to the cache, and lasts until its next run. After an error, such as that of a full
// cache, the cache holds the tokens that it held before.
enum qfuse_status qfuse_session_run_cached(const struct qfuse_session *session,
                                           const struct qfuse_kv_cache *cache,
                                           const char *const *names,
                                           const struct qfuse_tensor *inputs,
                                           size_t input_count,
                                           struct qfuse_tensor *outputs,
                                           size_t output_count);

// Gives the number of tokens that it holds for each sequence, padding included.
enum qfuse_status qfuse_kv_cache_length(const struct qfuse_kv_cache *cache, size_t *length);

// Forgets every token, and keeps the memory.
enum qfuse_status qfuse_kv_cache_clear(const struct qfuse_kv_cache *cache);

// Frees its memory, that of the last outputs included.
void qfuse_kv_cache_destroy(struct qfuse_kv_cache *cache);

// Prepares one fused operator. `options` may be null.
//
// Its inputs are the operands that are not constants: the op's, then the chain's, each followed by its scales and
// its zero points, and last the result's scales and zero points. Its one output is the result.
enum qfuse_status qfuse_program_from_operation(const struct qfuse_device *device,
                                               const struct qfuse_operation *operation,
                                               const struct qfuse_program_options *options,
                                               struct qfuse_program **program);

// Fuses a graph as it stands, picks its layouts and prepares its kernels. `options` may be null.
enum qfuse_status qfuse_program_from_graph(const struct qfuse_device *device,
                                           const struct qfuse_graph *graph,
                                           const struct qfuse_program_options *options,
                                           struct qfuse_program **program);

// Fills `info`, whose `struct_size` the caller has set. What it points to lives as long as the handle.
enum qfuse_status qfuse_program_describe(const struct qfuse_program *program,
                                         struct qfuse_program_info *info);

// Queues one run on the caller's memory. It does not compile, allocate on the device or wait, so it can be captured
// in a CUDA graph. On the processor it is done when the call returns.
//
// The tensors have the types, shapes and layouts that the program describes. The workspace is aligned to 16 bytes
// and may hold anything; runs that may overlap need one each. It and the outputs overlap nothing else. All of this
// memory stays valid until the run is done.
enum qfuse_status qfuse_program_run(const struct qfuse_program *program,
                                    const struct qfuse_stream *stream,
                                    const struct qfuse_tensor *inputs,
                                    size_t input_count,
                                    const struct qfuse_tensor *outputs,
                                    size_t output_count,
                                    void *workspace,
                                    size_t workspace_bytes);

// Runs that are already queued still finish. A CUDA graph that captured one must not be launched afterwards.
void qfuse_program_destroy(struct qfuse_program *program);

// Opens a model, which sets no dimensions. A null `device` is the best one for it, and `options` may be null.
enum qfuse_status qfuse_session_create(const struct qfuse_device *device,
                                       const struct qfuse_model *model,
                                       const struct qfuse_session_options *options,
                                       struct qfuse_session **session);

// Fills `info`, whose `struct_size` the caller has set. What it points to lives as long as the handle.
enum qfuse_status qfuse_session_describe(const struct qfuse_session *session,
                                         struct qfuse_session_info *info);

// Describes the outputs that these inputs give. Each has the `bytes` that it needs: set its `data`, and run.
//
// An input's memory is read only if its value steers a shape, as that of a Reshape's target may. It is then on the
// host if `stream` is null, and otherwise on the device, where the call waits for the stream.
enum qfuse_status qfuse_session_describe_outputs(const struct qfuse_session *session,
                                                 const struct qfuse_stream *stream,
                                                 const char *const *names,
                                                 const struct qfuse_tensor *inputs,
                                                 size_t input_count,
                                                 struct qfuse_tensor *outputs,
                                                 size_t output_count);

// Compiles the fastest kernels for inputs of these shapes now, rather than once they have recurred. It reads the
// inputs as `qfuse_session_describe_outputs` does.
enum qfuse_status qfuse_session_prepare(const struct qfuse_session *session,
                                        const struct qfuse_stream *stream,
                                        const char *const *names,
                                        const struct qfuse_tensor *inputs,
                                        size_t input_count);

// Runs on host memory, and returns when the outputs have been written there.
//
// The inputs may have any layout. The outputs are as `qfuse_session_describe_outputs` gives them.
enum qfuse_status qfuse_session_run(const struct qfuse_session *session,
                                    const char *const *names,
                                    const struct qfuse_tensor *inputs,
                                    size_t input_count,
                                    const struct qfuse_tensor *outputs,
                                    size_t output_count);

// Queues a run on the caller's stream and device memory. On the processor it is done when the call returns.
//
// The inputs are row-major, and the outputs are as `qfuse_session_describe_outputs` gives them. The addresses may
// differ from run to run. The outputs overlap nothing else, and all of this memory stays valid until the run is done.
// A run can be captured in a CUDA graph, unless an input's value steers a shape.
enum qfuse_status qfuse_session_run_on(const struct qfuse_session *session,
                                       const struct qfuse_stream *stream,
                                       const char *const *names,
                                       const struct qfuse_tensor *inputs,
                                       size_t input_count,
                                       const struct qfuse_tensor *outputs,
                                       size_t output_count);

// Runs that are already queued still finish. A CUDA graph that captured one must not be launched afterwards.
void qfuse_session_destroy(struct qfuse_session *session);

// The message of this thread's last failure, or "". It is valid until the thread's next failure.
const char *qfuse_last_error(void);

// The library's version, such as "0.1.0".
const char *qfuse_version(void);

// Describes the `DLTensor` that `dl_tensor` points to, and borrows its memory. It must be on `device`, or on the
// host if `device` is null.
enum qfuse_status qfuse_tensor_from_dlpack(const struct qfuse_device *device,
                                           const void *dl_tensor,
                                           struct qfuse_tensor *tensor);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* QFUSE_H */
