//! The properties of a GPU that kernels are specialized for.

#[derive(Clone, Copy, Debug)]
pub(super) struct Target {
    /// Which of the machine's GPUs it is. Each has its own copy of the constants.
    pub ordinal: usize,
    /// 90 for compute capability 9.0.
    pub architecture: u32,
    pub multiprocessors: usize,
    /// The most shared memory that one block can have.
    pub shared_bytes: usize,
    /// Whether the Hopper kernels, which use wgmma and TMA, can be compiled and run.
    pub has_wgmma: bool,
}

impl Target {
    /// Estimates the occupancy, in blocks on one multiprocessor. `registers` is the count for each thread.
    pub(super) fn resident_blocks(&self, threads: usize, registers: usize, shared_bytes: usize) -> usize {
        const RESERVED_BYTES: usize = 1024;
        let by_registers = 65_536 / (threads * registers.next_multiple_of(8));
        let by_memory = (self.shared_bytes + RESERVED_BYTES) / (shared_bytes + RESERVED_BYTES);
        by_registers.min(by_memory).clamp(1, 16)
    }
}
