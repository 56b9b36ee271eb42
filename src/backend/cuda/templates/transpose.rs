//! csrc/cuda/transpose.cu: the form of the `pointwise` template for a source and a result in different layouts.

use crate::backend::cuda::epilogue::Epilogue;
use crate::backend::cuda::program::{Arguments, Deferred, Definitions, Program};
use crate::backend::cuda::source::Source;
use crate::codegen::{Axis, Chain, Indexer};
use crate::op::Operand;

const THREAD_ELEMENTS: usize = 16;

/// The fewest and the most elements in a tile.
const TILE_SIZES: [usize; 2] = [1024, 4096];

/// The bytes in a sector of the L2 cache. A run of fewer wastes the rest.
const SECTOR_BYTES: usize = 32;

pub(super) struct Transposition<'a> {
    source: Source<'a>,
    epilogue: Epilogue,
    /// The axes that the matrices run over.
    outer: Vec<Axis>,
}

impl<'a> Transposition<'a> {
    /// `None` unless the source and the result are contiguous along different axes, and the chain reads the source once.
    pub(super) fn of(chain: &Chain, src: &'a Operand) -> Option<Self> {
        let mut outer = Axis::merged(chain.tensors(), chain.dst.memory_order());
        let columns =
            outer.pop().filter(|axis| axis.stride(&chain.dst) == 1 && axis.stride(&src.desc) > 1)?;
        let rows = outer.remove(outer.iter().position(|axis| axis.stride(&src.desc) == 1)?);
        outer.resize(outer.len().max(1), Axis::NONE);
        let source = Source::new(src, [&outer[..], &[columns]].concat(), rows);
        let mut epilogue =
            Epilogue::new(chain.clone(), Indexer { rows: [&outer[..], &[rows]].concat(), columns });
        let fits = src.as_constant().is_none()
            && src.dims() == chain.dst.dims()
            && !epilogue.is_huge()
            && epilogue.forward(0, true);
        fits.then_some(Self { source, epilogue, outer })
    }

    fn rows(&self) -> usize {
        self.source.columns()
    }

    fn tile_rows(&self, tile_columns: usize) -> usize {
        let [fewest, most] = TILE_SIZES.map(|size| size / tile_columns);
        self.rows().next_power_of_two().clamp(fewest, most)
    }

    fn blocks(&self, tile_columns: usize) -> usize {
        let matrices = self.epilogue.rows() / self.rows();
        matrices
            * self.rows().div_ceil(self.tile_rows(tile_columns))
            * self.epilogue.columns().div_ceil(tile_columns)
    }

    /// The columns that a thread finishes at once: one store, or fewer if the chain's loads would take too many registers.
    fn width(&self, tile_columns: usize) -> usize {
        let widest = self.epilogue.stored_vector().min(tile_columns);
        (0..=widest.ilog2())
            .map(|power| 1 << power)
            .rfind(|&width| self.epilogue.fetched_words(width) <= 16)
            .unwrap_or(1)
    }

    /// The work for each element, which is 1 if tiles are full and both sides move whole sectors.
    pub(super) fn cost(&self, tile_columns: usize) -> f64 {
        let sizes = [self.source.operand.dtype().size(), self.epilogue.element_sizes().next().unwrap_or(1)];
        // A run that covers its whole axis usually continues in the next line.
        let waste = |run: usize, extent: usize, size: usize| {
            if run >= extent { 0.0 } else { SECTOR_BYTES as f64 / (4 * run * size) as f64 }
        };
        let padded = (self.blocks(tile_columns) * self.tile_rows(tile_columns) * tile_columns) as f64
            / (self.epilogue.rows() * self.epilogue.columns()) as f64;
        padded
            * (1.0
                + waste(self.tile_rows(tile_columns), self.rows(), sizes[0])
                + waste(tile_columns, self.epilogue.columns(), sizes[1]))
    }

    pub(super) fn program(&self, tile_columns: usize) -> Program {
        let (Self { source, epilogue, outer }, tile_rows) = (self, self.tile_rows(tile_columns));
        let threads = tile_rows * tile_columns / THREAD_ELEMENTS;
        let (width, loaded) = (self.width(tile_columns), source.vector().min(tile_rows));
        let (mut definitions, mut arguments) = (Definitions::default(), Arguments::default());
        definitions
            .int("THREADS", threads)
            .int("TILE_ROWS", tile_rows)
            .int("TILE_COLUMNS", tile_columns)
            .int("WIDTH", width)
            .int("LOADED", loaded)
            .int("AXES", outer.len())
            .int("FORWARDED", epilogue.forwarded().expect("the source is forwarded"));
        epilogue.emit(&mut definitions, &mut arguments);
        source.emit("Source", &mut definitions, &mut arguments);
        arguments
            .extents(outer)
            .divisor(self.rows().div_ceil(tile_rows))
            .divisor(epilogue.columns().div_ceil(tile_columns));
        arguments.value(self.rows() as u32).defer(Deferred::Direction);
        let size = source.operand.dtype().size();
        Program {
            file: "transpose",
            implementation: format!("transpose:{tile_rows}x{tile_columns}"),
            definitions,
            arguments,
            blocks: self.blocks(tile_columns),
            threads,
            shared_bytes: tile_rows * tile_columns * size + tile_columns / width * (loaded * size).max(4),
            prepass: None,
        }
    }
}
