//! How a warp-specialized block divides a multiprocessor's registers between its producers and its consumers.

const WARPGROUP: usize = 128;

/// A block of two producer warps and some consumer warpgroups.
#[derive(Clone, Copy)]
pub(super) struct Warpgroups {
    pub consumers: usize,
    /// The blocks that must fit on a multiprocessor.
    pub occupancy: usize,
}

impl Warpgroups {
    /// The registers of a producer and of a consumer thread after `setmaxnreg`, which needs a whole producer warpgroup.
    /// A small block has just two producer warps instead, and every thread keeps the registers that it starts with.
    pub(super) fn register_split(self) -> Option<(usize, usize)> {
        match (self.occupancy, self.consumers) {
            (1, 2) => Some((40, 232)),
            (1, 3) => Some((32, 160)),
            (1, 4) => Some((32, 112)),
            _ => None,
        }
    }

    pub(super) fn threads(self) -> usize {
        self.consumers * WARPGROUP + if self.register_split().is_some() { WARPGROUP } else { WARPGROUP / 2 }
    }

    /// Each of a multiprocessor's four schedulers has 512 registers for each lane of its warps.
    pub(super) fn registers_at_launch(self) -> usize {
        (512 / (self.occupancy * self.threads()).div_ceil(WARPGROUP) / 8 * 8).min(255)
    }

    pub(super) fn consumer_registers(self) -> usize {
        self.register_split().map_or(self.registers_at_launch(), |(_, consumer)| consumer)
    }
}
