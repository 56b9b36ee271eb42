// What every shader starts with. Ahead of it, the host enables the explicit arithmetic types, and defines THREADS,
// WORKGROUPS and POINTERS.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_8bit_storage : require
#extension GL_EXT_shader_16bit_storage : require
#extension GL_EXT_spirv_intrinsics : require
#extension GL_KHR_memory_scope_semantics : require
#ifdef MMA_M
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_shader_subgroup_basic : require
#pragma use_vulkan_memory_model
#endif

// Without SignedZeroInfNanPreserve and RoundingModeRTE, a driver may assume that nothing is NaN or infinite, and
// may round towards zero. DenormPreserve is asked for where the device has it.
spirv_execution_mode(capabilities = [4466], 4461, 32);
spirv_execution_mode(capabilities = [4467], 4462, 32);
#if KEEPS_SUBNORMALS
spirv_execution_mode(capabilities = [4464], 4459, 32);
#endif

layout(local_size_x = THREADS) in;

// Tensors are reached by address. Every device has room for 16 addresses in its push constants. If there are more,
// the first one points to a table of them.
layout(push_constant) uniform Pointers { uint64_t pointers[16]; };
layout(buffer_reference, buffer_reference_align = 8) readonly buffer PointerTable { uint64_t entries[]; };
#if POINTERS <= 16
#define POINTER(position) pointers[position]
#else
#define POINTER(position) PointerTable(pointers[0]).entries[position]
#endif

#define THREAD gl_LocalInvocationIndex
#define UNROLLED(i, count) [[unroll]] for (uint i = 0; i < (count); i++)
// A software driver expands each load and each matrix product lane by lane, and takes seconds to compile many.
#if IS_SOFTWARE
#define UNROLLED_ON_GPU(i, count) [[dont_unroll]] for (uint i = 0; i < (count); i++)
#else
#define UNROLLED_ON_GPU(i, count) UNROLLED(i, count)
#endif
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

// The template's work for one workgroup.
void run(uint workgroup);

// The grid has two dimensions only because devices limit the length of each.
void main() {
  uint workgroup = gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x;
  if (workgroup < WORKGROUPS) run(workgroup);
}
