//! csrc/cuda/attention/mask_ranges.cu: finds, in each run, which tiles an additive mask hides or leaves alone.
//!
//! Exporters combine a causal mask with the padding of each sequence, so the mask is rarely a constant.

use super::chains::{Chains, Stage};
use super::visibility::{HIDDEN, additive_mask};
use crate::backend::cuda::epilogue::type_name;
use crate::backend::cuda::program::{Address, Arguments, Definitions, Program};
use crate::op::Operand;

/// The queries of one of the attention kernel's consumers, which share an entry of the table.
pub(super) const WGMMA_M: usize = 64;

/// The axes that a tensor map has left for the heads.
pub(super) const HEAD_AXES: usize = 3;

const THREADS: usize = 1024;

/// The size of a `KeyRanges`.
const RANGES_BYTES: usize = 16;

/// Scanning a mask that fewer heads share costs more than it can save.
const FEWEST_HEADS: usize = 4;

pub(super) struct MaskScan<'a> {
    chains: &'a Chains,
    mask: &'a Operand,
}

impl<'a> MaskScan<'a> {
    pub(super) fn of(chains: &'a Chains, tile_keys: usize) -> Option<Self> {
        let scan = Self { chains, mask: additive_mask(chains.problem(Stage::Scores))? };
        let is_matrix = [1, 2].into_iter().all(|back| scan.axis(back).0 > 1);
        let is_shared = chains.heads.iter().product::<usize>() >= FEWEST_HEADS * scan.matrices();
        let is_long = chains.is_general || chains.keys > 2 * tile_keys;
        (scan.mask.dtype().is_float() && is_matrix && is_shared && is_long).then_some(scan)
    }

    /// The extent and the stride of an axis, counted from the end. A broadcast axis has an extent of 1.
    fn axis(&self, back: usize) -> (usize, usize) {
        self.mask.desc.axes().nth_back(back - 1).filter(|&(_, stride)| stride != 0).unwrap_or((1, 0))
    }

    /// The fastest first.
    fn head_axes(&self) -> [(usize, usize); HEAD_AXES] {
        std::array::from_fn(|axis| self.axis(3 + axis))
    }

    fn matrices(&self) -> usize {
        self.head_axes().iter().map(|axis| axis.0).product()
    }

    /// The groups of queries in a matrix, each of which has one entry in the table.
    fn groups(&self) -> usize {
        self.chains.queries.div_ceil(WGMMA_M)
    }

    fn table(&self) -> Address {
        Address::Workspace(0..self.matrices() * self.groups() * RANGES_BYTES)
    }

    /// Appends a `MaskTable` of wgmma_operands.cuh.
    pub(super) fn append_table(&self, arguments: &mut Arguments) {
        let mut entries = self.groups();
        let steps = self.head_axes().map(|(extent, _)| {
            entries *= extent;
            if extent > 1 { (entries / extent) as u32 } else { 0 }
        });
        arguments.pointer(self.table()).value(steps).value(self.groups() as u32);
    }

    pub(super) fn program(&self) -> Program {
        let (mut definitions, mut arguments) = (Definitions::default(), Arguments::default());
        definitions.alias("Mask", type_name(self.mask.dtype())).int("THREADS", THREADS).int("ROWS", WGMMA_M);
        arguments.pointer(self.chains.address_of(Stage::Scores, self.mask));
        for (extent, _) in self.head_axes() {
            arguments.divisor(extent);
        }
        for (_, stride) in self.head_axes().into_iter().chain([self.axis(2), self.axis(1)]) {
            arguments.value(stride as i64);
        }
        arguments.divisor(self.groups()).pointer(self.table());
        arguments.value([self.chains.queries as u32, self.chains.keys as u32]).value(HIDDEN as f32);
        Program {
            file: "attention/mask_ranges",
            implementation: "mask_ranges".into(),
            definitions,
            arguments,
            blocks: self.matrices() * self.groups(),
            threads: THREADS,
            shared_bytes: THREADS / 32 * RANGES_BYTES,
            prepass: None,
        }
    }
}
