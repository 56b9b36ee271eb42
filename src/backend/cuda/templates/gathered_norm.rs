//! A norm whose rows a gather then reorders, as the roll and the partition of shifted windows do. The norm reads its
//! rows in that order instead.

use super::Template;
use super::extension::Extension;
use super::norm::{Job, Norm};
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::{Epilogue, Varying};
use crate::backend::cuda::program::{Address, Program};
use crate::codegen::Chain;
use crate::error::Result;
use crate::op::{Op, Problem, Sequence, gather_position};
use crate::tensor::Tensor;

pub(super) struct GatheredRows {
    /// The gather's epilogue. Only its store is used.
    gathered: Epilogue,
    /// `s32[rows]`: for each row of the result, a row of the source.
    source_rows: Tensor,
}

/// The indices of a gather that copies as many rows as its matrix has, if they are constants that lie inside it.
fn source_rows(gather: &Problem) -> Result<Option<Tensor>> {
    let Op::Gather { src, indices, axis: 0 } = gather.op() else { return Ok(None) };
    let (&[rows, _], Some(indices)) = (src.dims(), indices.as_constant()) else { return Ok(None) };
    let is_copy = gather.only_copies() && gather.dst().dims() == src.dims() && indices.dims() == [rows, 1];
    let positions =
        indices.values().map(|index| gather_position(index as i64, rows).ok().map(|row| row as i32));
    let positions = positions.collect::<Option<Vec<_>>>().filter(|_| is_copy);
    positions.map(|positions| Tensor::new(&[rows], &positions)).transpose()
}

impl Extension<2, Norm> for GatheredRows {
    fn accept<'a>(sequence: &'a Sequence, target: &Target) -> Result<Option<(Job<'a>, Self)>> {
        let ([norm, gather], true) = (&sequence.members[..], sequence.is_pipeline()) else { return Ok(None) };
        let job = <Norm as Template<2>>::accept(&norm.problem, target)?.filter(|job| !job.is_peeled());
        let Some(job) = job else { return Ok(None) };
        let Some(source_rows) = source_rows(&gather.problem)? else { return Ok(None) };
        let gathered = Epilogue::along(Chain::after_op(&gather.problem)?, 1);
        Ok((!gathered.is_huge()).then_some((job, Self { gathered, source_rows })))
    }

    fn generalize(&mut self) {
        self.gathered.generalize(Varying::Axes);
    }

    fn extend(&self, mut program: Program, _: &Sequence, _: usize) -> Program {
        let Program { definitions, arguments, .. } = &mut program;
        self.gathered.emit_as("Gathered", false, definitions, arguments);
        arguments.pointer(Address::Constant(self.source_rows.clone()));
        definitions.line("#define HAS_GATHER");
        program.implementation += "+gather";
        program
    }
}
