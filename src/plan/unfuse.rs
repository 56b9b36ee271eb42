//! The baseline that fusion is measured against: a problem's operation, then one kernel for each post-op.

use super::schedule::{Place, Schedule, Storage, Task};
use crate::error::Result;
use crate::op::{Gate, Op, Operand, PostOp, Problem, Source, Term};
use crate::tensor::{DType, Quant, TensorDesc};

/// The kernels of `problem` without fusion. Nothing is slowed on purpose: a post-op dequantizes its own operands,
/// and the last one writes a float result itself.
pub(crate) fn unfused(problem: &Problem) -> Result<Schedule> {
    let (op, dst) = (problem.op(), problem.dst());
    let is_quantized = dst.dtype().is_int8() && !problem.computes_in_integers();
    let is_cast_product = op.product().is_some() && matches!(dst.dtype(), DType::F16 | DType::BF16);
    let is_bare_gate = matches!(op, Op::Gate(_)) && problem.post_ops().is_empty();
    let converts_separately =
        (is_quantized && !is_bare_gate) || (is_cast_product && problem.post_ops().is_empty());
    let stages: Vec<_> =
        problem.post_ops().iter().map(Some).chain(converts_separately.then_some(None)).collect();
    if stages.is_empty() && !is_bare_gate {
        return Ok(Schedule::of_problem(problem));
    }

    let mut unfuser = Unfuser::new(problem)?;
    let first = match op {
        Op::Pointwise { src } => src.clone(),
        Op::Gate(gate) if is_bare_gate => return unfuser.gate(gate, true).map(|_| unfuser.schedule),
        Op::Gate(gate) => unfuser.gate(gate, false)?,
        _ => unfuser.push(op.clone(), None, false)?,
    };
    let mut values = vec![first];
    for (index, stage) in stages.iter().enumerate() {
        let is_last = index + 1 == stages.len();
        let mut post_op = stage.cloned();
        for term in post_op.iter_mut().flat_map(PostOp::terms_mut) {
            match *term {
                Term::Earlier(steps) => *term = values[steps].clone().into(),
                Term::Destination(quant) if !is_last => *term = unfuser.old_destination(quant).into(),
                _ => {}
            }
        }
        values.push(unfuser.push(Op::Pointwise { src: values[index].clone() }, post_op, is_last)?);
    }
    Ok(unfuser.schedule)
}

/// Builds the schedule of one problem's unfused kernels.
struct Unfuser<'a> {
    problem: &'a Problem,
    schedule: Schedule,
    /// Indexed by the number in an operand's `Source::Input`. The problem's own inputs come first.
    places: Vec<Place>,
    intermediate: TensorDesc,
}

impl<'a> Unfuser<'a> {
    fn new(problem: &'a Problem) -> Result<Self> {
        let schedule = Schedule::with_ports_of(problem);
        let dtype = if problem.computes_in_integers() { DType::S64 } else { DType::F32 };
        let dst = problem.dst().desc;
        let intermediate = TensorDesc::dense(dtype, dst.dims(), dst.memory_order().into_iter())?;
        Ok(Self { problem, places: schedule.input_places(), schedule, intermediate })
    }

    fn operand(&mut self, place: Place) -> Operand {
        let mut operand = Operand::new(place.desc);
        operand.source = Source::Input(self.places.len());
        self.places.push(place);
        operand
    }

    fn destination(&self) -> Place {
        Place::whole(Storage::Output(0), self.problem.dst().desc)
    }

    fn old_destination(&mut self, quant: Quant) -> Operand {
        let operand = self.operand(self.destination());
        if quant == Quant::IDENTITY { operand } else { operand.quantized(quant) }
    }

    /// Adds a gated product as two kernels: the product writes all of its columns, and the gate reads them.
    fn gate(&mut self, gate: &Gate, is_last: bool) -> Result<Operand> {
        let mut gate = gate.clone();
        if let Op::MatMul(linear) = &*gate.op {
            let whole = gate.columns(&linear.result_dims()?)?;
            let (write, quantization) = (self.schedule.temporary(whole.desc), whole.quantization.clone());
            let stored = self.push_into((*gate.op).clone(), None, whole, write)?;
            (*gate.op, gate.rounding) = (Op::Pointwise { src: Operand { quantization, ..stored } }, None);
        }
        self.push(Op::Gate(gate), None, is_last)
    }

    /// Adds a kernel, and returns the operand through which later ones read its result.
    fn push(&mut self, op: Op, post_op: Option<PostOp>, is_last: bool) -> Result<Operand> {
        let (dst, write) = if is_last {
            (self.problem.dst().clone(), self.destination())
        } else {
            (Operand::new(self.intermediate), self.schedule.temporary(self.intermediate))
        };
        self.push_into(op, post_op, dst, write)
    }

    fn push_into(&mut self, op: Op, post_op: Option<PostOp>, dst: Operand, write: Place) -> Result<Operand> {
        let (problem, labels) = Problem::with_labels(op, post_op.into_iter().collect(), dst)?;
        let reads = labels.into_iter().map(|label| self.places[label]).collect();
        self.schedule.push(Task::new(None, problem, reads, write));
        Ok(self.operand(write))
    }
}
