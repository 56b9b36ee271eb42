//! A product whose result is stored, with a pointwise problem that reads it: a residual and its quantized copy, or a
//! skip connection and its copy in a concat.

use super::Wgmma;
use super::job::Job;
use super::shape::KNOBS;
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::{Epilogue, Varying};
use crate::backend::cuda::program::Program;
use crate::backend::cuda::templates::extension::Extension;
use crate::backend::cuda::templates::product::column_axis;
use crate::codegen::Chain;
use crate::error::Result;
use crate::op::{Op, Sequence};

/// A longer chain on bytes is faster in a kernel of its own.
const MAX_BYTE_INSTRUCTIONS: usize = 12;

/// The epilogue of the pointwise problem.
pub(in crate::backend::cuda::templates) struct AuxOutput(Epilogue);

impl Extension<KNOBS, Wgmma> for AuxOutput {
    fn accept<'a>(sequence: &'a Sequence, target: &Target) -> Result<Option<(Job<'a>, Self)>> {
        let Some(aux_output) = sequence.reader_of_kept() else { return Ok(None) };
        let (Op::Pointwise { src }, product) = (aux_output.op(), &sequence.members[0].problem) else {
            return Ok(None);
        };
        // A depthwise convolution gains more from its own template than from joining.
        if matches!(product.op(), Op::Conv(conv) if conv.weights.dims()[1] == 1) {
            return Ok(None);
        }
        let Some(job) = Job::of_problem(product, target)? else { return Ok(None) };
        let mut epilogue = Epilogue::along(Chain::from_source(aux_output, src)?, column_axis(product));
        let requantizes = src.dtype().is_int8()
            && aux_output.dst().dtype().is_int8()
            && epilogue.instructions() <= MAX_BYTE_INSTRUCTIONS;
        // The two share their rows' coordinates, and no registers are set aside for the auxiliary output's loads.
        let fits = (src.dtype().is_float() || requantizes)
            && src.dims() == aux_output.dst().dims()
            && [&epilogue, &job.main.product.epilogue].iter().all(|each| each.row_axes() == 1)
            && epilogue.forward(0, true)
            && epilogue.fetched_words(1) == 0;
        Ok(fits.then_some((job, Self(epilogue))))
    }

    fn generalize(&mut self) {
        self.0.generalize(Varying::RowAlignment);
    }

    fn extend(&self, mut program: Program, sequence: &Sequence, _: usize) -> Program {
        let Program { definitions, arguments, .. } = &mut program;
        arguments
            .of_member(sequence, 1, |arguments| self.0.emit_as("AuxOutput", false, definitions, arguments));
        definitions.line("#define HAS_AUX_OUTPUT");
        program
    }
}
