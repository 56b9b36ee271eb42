//! The definitions and arguments that both stem kernels are given.

use super::filters::{self, Bank};
use super::job::{Job, QUAD, Reader};
use crate::backend::cuda::epilogue::type_name;
use crate::backend::cuda::program::{Arguments, Definitions};
use crate::error::Result;

impl Job<'_> {
    /// Appends arguments that point at the tensors of the problem at this position.
    fn emit_member(&self, member: usize, arguments: &mut Arguments, emit: impl FnOnce(&mut Arguments)) {
        match self.sequence {
            Some(sequence) => arguments.of_member(sequence, member, emit),
            None => emit(arguments),
        }
    }

    /// Defines what every stem is given. Appends its loader, the convolution's image, the weights, and the pooled image.
    pub(super) fn emit(
        &self,
        bank: &Bank<'_>,
        definitions: &mut Definitions,
        arguments: &mut Arguments,
    ) -> Result<()> {
        let (src, size) = (&self.conv.src, |dims: &[usize]| [dims[2] as u32, dims[3] as u32]);
        definitions
            .window(&self.conv.window)
            .int("CHANNELS", src.dims()[1])
            .int("WARP_N", bank.warp_n)
            .int("STEPS", bank.steps)
            .flag("HAS_CORRECTIONS", self.zero_point != 0)
            .flag("HAS_WHOLE_QUADS", src.dims()[3].is_multiple_of(QUAD))
            .alias("Pixel", type_name(src.dtype()))
            .include("stem/patch.cuh");

        let quantizes = matches!(self.reader, Reader::Quantized(_));
        self.emit_member(0, arguments, |arguments| match &self.reader {
            Reader::Stored(source) => source.emit("Source", definitions, arguments),
            Reader::Quantized(quantizer) => quantizer.emit_as("Quantizer", false, definitions, arguments),
        });
        definitions
            .alias("Reader", if quantizes { "QuantizedImage<Quantizer>" } else { "StoredImage<Source>" });
        arguments.value(size(src.dims())).value([self.zero_point as u8; 4]).align(8);

        let conv = usize::from(quantizes);
        self.emit_member(conv, arguments, |arguments| self.product.epilogue.emit(definitions, arguments));
        arguments.value(size(self.product.problem.dst().dims()));
        filters::append(self, bank, arguments)?;
        if let Some(pool) = &self.pool {
            self.emit_member(conv + 1, arguments, |arguments| {
                pool.emit_as("PoolEpilogue", false, definitions, arguments)
            });
            arguments.value(size(self.result_dims));
        }
        Ok(())
    }
}
