//! csrc/cuda/attention/mask_ranges.cu: finds, in each run, which tiles an additive mask hides, and packs it into bits.
//!
//! Exporters combine a causal mask with the padding of each sequence, so the mask is rarely a constant.

use super::chains::{Chains, Stage};
use super::visibility::{HIDDEN, additive_mask};
use crate::backend::cuda::epilogue::type_name;
use crate::backend::cuda::program::{Address, Arguments, Definitions, Program};
use crate::op::Operand;

/// The axes that a tensor map has left for the heads.
pub(super) const HEAD_AXES: usize = 3;

/// The queries that share a `KeyRange`, and its size.
const SCANNED_QUERIES: usize = 32;
const RANGE_BYTES: usize = 16;

/// Scanning a mask that fewer heads share costs more than it can save.
const FEWEST_HEADS: usize = 4;

pub(super) struct MaskScan<'a> {
    chains: &'a Chains,
    mask: &'a Operand,
    tile_keys: usize,
    /// The queries of a matrix, padded to whole work tiles.
    queries: usize,
    /// If it is false the scan has no blocks, and the attention reads the mask itself.
    runs: bool,
}

impl<'a> MaskScan<'a> {
    pub(super) fn of(chains: &'a Chains, [tile_queries, tile_keys]: [usize; 2], runs: bool) -> Option<Self> {
        let mask = additive_mask(chains.problem(Stage::Scores))?;
        let scan =
            Self { chains, mask, tile_keys, queries: chains.queries.next_multiple_of(tile_queries), runs };
        let is_matrix = [1, 2].into_iter().all(|back| scan.axis(back).0 > 1);
        let is_shared = chains.heads.iter().product::<usize>() >= FEWEST_HEADS * scan.matrices();
        (mask.dtype().is_float() && is_matrix && is_shared).then_some(scan)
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

    fn tiles(&self) -> usize {
        self.chains.keys.div_ceil(self.tile_keys)
    }

    fn blocks(&self) -> usize {
        if self.runs { self.matrices() * self.queries / SCANNED_QUERIES } else { 0 }
    }

    /// Defines the word that holds a thread's bits for one row of a tile, and appends where the ranges and the bits lie.
    fn emit_results(&self, definitions: &mut Definitions, arguments: &mut Arguments) {
        let word_bytes = if self.tile_keys <= 128 { 4 } else { 8 };
        definitions.alias("KeyBits", format_args!("u{}", 8 * word_bytes));
        let ranges_end = self.blocks() * RANGE_BYTES;
        let bits_end = ranges_end + self.matrices() * self.tiles() * self.queries * 4 * word_bytes;
        for bytes in [0..ranges_end, ranges_end..bits_end] {
            arguments.pointer(if self.runs { Address::Workspace(bytes) } else { Address::Nowhere });
        }
    }

    /// Appends a `MaskTable` of wgmma_operands.cuh.
    pub(super) fn emit_table(&self, definitions: &mut Definitions, arguments: &mut Arguments) {
        self.emit_results(definitions.line("#define SCANS_MASK"), arguments);
        let mut matrices = 1;
        let steps = self.head_axes().map(|(extent, _)| {
            matrices *= extent;
            if extent > 1 { (matrices / extent) as u32 } else { 0 }
        });
        arguments.value(steps).value(self.queries as u32);
    }

    pub(super) fn program(&self) -> Program {
        let (mut definitions, mut arguments) = (Definitions::default(), Arguments::default());
        definitions.alias("Mask", type_name(self.mask.dtype())).int("KEYS", self.tile_keys);
        arguments.pointer(self.chains.address_of(Stage::Scores, self.mask));
        for (extent, _) in self.head_axes() {
            arguments.divisor(extent);
        }
        for (_, stride) in self.head_axes().into_iter().chain([self.axis(2), self.axis(1)]) {
            arguments.value(stride as i64);
        }
        self.emit_results(&mut definitions, arguments.divisor(self.queries / SCANNED_QUERIES));
        let counts = [self.chains.queries, self.chains.keys, self.tiles()];
        arguments.value(counts.map(|count| count as u32)).value(HIDDEN as f32);
        Program {
            file: "attention/mask_ranges",
            implementation: "mask_ranges".into(),
            definitions,
            arguments,
            blocks: self.blocks(),
            threads: 32 * SCANNED_QUERIES,
            shared_bytes: 0,
            prepass: None,
        }
    }
}
