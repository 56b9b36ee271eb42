//! The steps of a chain that depend on one 8-bit value alone, as a table of their 256 results.
//!
//! The loop that would have run those steps computes the table, so the results are the same.

use super::lowering::{Epilogue, Lowering};
use super::template::Template;
use super::values::dense_like;
use crate::backend::onednn::loops::{ByteMap, Loop, Table};
use crate::codegen::Arithmetic;
use crate::error::Result;
use crate::op::{Binary, Op, Operand, PostOp, Source, Term, Unary};
use crate::tensor::{DType, Quant, Tensor, TensorDesc};

/// A chain that is cut at a rounding to 8 bits.
struct Cut<'a> {
    before: &'a [PostOp],
    dtype: DType,
    quant: Quant,
    /// It starts from the rounded value.
    after: Vec<PostOp>,
}

impl<'a> Cut<'a> {
    /// There is none unless that step rounds the one before it, and no later step reads an earlier value.
    fn at(chain: &'a [PostOp], step: usize) -> Option<Self> {
        let PostOp::Unary(Unary::Requantize(dtype, quant), Term::Previous) = chain[step] else { return None };
        let mut after = chain[step + 1..].to_vec();
        for term in after.iter_mut().flat_map(PostOp::terms_mut) {
            if let Term::Earlier(steps) = term {
                *steps = steps.checked_sub(step + 1)?;
            }
        }
        Some(Self { before: &chain[..step], dtype, quant, after })
    }
}

/// The cut after the longest start of `chain` that reads no tensor, if that start is costly enough to be worth a pass.
fn costly_start(chain: &[PostOp]) -> Option<Cut<'_>> {
    let cut = (0..without_tensors(chain).len()).rev().find_map(|step| Cut::at(chain, step))?;
    cut.before.iter().any(is_costly).then_some(cut)
}

/// The steps before the first one that reads a tensor.
fn without_tensors(chain: &[PostOp]) -> &[PostOp] {
    let reads_tensor = |step: &PostOp| step.terms().iter().any(|term| term.tensor().is_some());
    &chain[..chain.iter().position(reads_tensor).unwrap_or(chain.len())]
}

/// Whether a step takes more than a few instructions, or cannot be one of oneDNN's post-ops.
fn is_costly(step: &PostOp) -> bool {
    let is_cheap = matches!(
        step,
        PostOp::Unary(Unary::Relu | Unary::Clip { .. } | Unary::LeakyRelu { .. } | Unary::Linear { .. }, _)
            | PostOp::Unary(Unary::Requantize(..), _)
            | PostOp::Binary(Binary::Add | Binary::Sub | Binary::Mul | Binary::Min | Binary::Max, _)
    );
    !is_cheap || step.terms().iter().any(|term| matches!(term, Term::Earlier(_)))
}

fn holds_bytes(operand: &Operand) -> bool {
    operand.dtype().is_int8() && operand.fixed_quant().is_some()
}

/// Whether the whole epilogue turns one byte into another.
fn maps_bytes(epilogue: Epilogue<'_>) -> bool {
    holds_bytes(epilogue.dst) && without_tensors(epilogue.chain).len() == epilogue.chain.len()
}

impl Lowering<'_> {
    fn uses_tables(&self, epilogue: Epilogue<'_>) -> bool {
        !self.engine.is_asynchronous
            && epilogue.arithmetic == Arithmetic::Real
            && !matches!(self.template, Template::Staged | Template::Single)
    }

    /// Has a product's primitive store the first rounding of its chain, if a table can go on from there. That replaces
    /// costly post-ops, or rides on the copy that a destination with gaps needs anyway.
    pub(super) fn product_then_table(&mut self, op: &Op, epilogue: Epilogue<'_>) -> Result<bool> {
        let Epilogue { chain, dst, .. } = epilogue;
        let cut = (0..chain.len()).find_map(|step| Cut::at(chain, step));
        let Some(cut) = cut.filter(|_| self.uses_tables(epilogue)) else { return Ok(false) };
        let rest = Epilogue::real(&cut.after, dst);
        let pays = match maps_bytes(rest) {
            true => cut.after.iter().any(is_costly) || !dst.desc.is_dense(),
            false => costly_start(&cut.after).is_some(),
        };
        if !pays {
            return Ok(false);
        }
        let desc = match op {
            Op::Conv(_) => TensorDesc::channels_last(cut.dtype, dst.dims())?,
            _ => TensorDesc::new(cut.dtype, dst.dims())?,
        };
        let bytes = self.scratch(desc).quantized(cut.quant);
        self.product(op, false, Epilogue::real(cut.before, &bytes))?;
        self.pointwise(&bytes, rest).map(|()| true)
    }

    /// Runs a chain on 8-bit values with a table, followed by a loop if its end reads other tensors or stores floats.
    pub(super) fn table(&mut self, src: &Operand, epilogue: Epilogue<'_>) -> Result<bool> {
        if !self.uses_tables(epilogue) || !holds_bytes(src) {
            return Ok(false);
        }
        if maps_bytes(epilogue) {
            let table = self.tabulate(src, epilogue)?;
            self.push_loop("table", ByteMap::new(src, Some(table), epilogue.dst)?);
            return Ok(true);
        }
        let Some(cut) = costly_start(epilogue.chain) else { return Ok(false) };
        let bytes = self.scratch(dense_like(&src.desc, cut.dtype, src.dims())?).quantized(cut.quant);
        self.table(src, Epilogue::real(cut.before, &bytes))?;
        self.host_loop(&bytes, Epilogue::real(&cut.after, epilogue.dst)).map(|()| true)
    }

    fn tabulate(&mut self, src: &Operand, Epilogue { chain, dst, .. }: Epilogue<'_>) -> Result<Table> {
        let mut table: Table = std::array::from_fn(|byte| byte as u8);
        let desc = |like: &Operand| TensorDesc::new(like.dtype(), &[256]);
        let every_byte = Operand::constant(Tensor::from_bytes(desc(src)?, &table)?);
        let every_byte = Operand { quantization: src.quantization.clone(), ..every_byte };
        let results = Operand { desc: desc(dst)?, source: Source::Input(0), ..dst.clone() };
        let body = self.pointwise_loop(&every_byte, Epilogue::real(chain, &results))?;
        let address = table.as_mut_ptr() as usize;
        // SAFETY: the only slot is the table.
        unsafe { body.run(&self.frame(&move |_| address)) };
        Ok(table)
    }
}
