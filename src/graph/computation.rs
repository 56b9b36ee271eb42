use crate::op::{Op, Operand, Param, PostOp, Quantization, tensors_mut};
use crate::tensor::Tensor;

/// The unchecked parts of a node's problem.
///
/// Its operands name the values that they read (see [`Value::read_by`](super::Value::read_by)) rather than
/// positions among inputs, so they keep their meaning when they move from one computation to another.
#[derive(Clone, Debug, PartialEq)]
pub struct Computation {
    /// The operation before the chain.
    pub op: Op,
    /// The chain.
    pub post_ops: Vec<PostOp>,
    /// The result, row-major.
    pub dst: Operand,
}

impl Computation {
    /// Groups the parts. They are checked when they become a node.
    pub fn new(op: Op, post_ops: Vec<PostOp>, dst: Operand) -> Self {
        Self { op, post_ops, dst }
    }

    /// A quantize, a dequantize or a cast: the real values of `src`, stored as `dst`.
    pub fn conversion(src: Operand, dst: Operand) -> Self {
        Self::new(Op::Pointwise { src }, Vec::new(), dst)
    }

    /// The operands of the operation and of the chain, without their scales and zero points.
    pub(crate) fn operands_mut(&mut self) -> impl Iterator<Item = &mut Operand> {
        self.op.operands_mut().into_iter().chain(tensors_mut(&mut self.post_ops))
    }

    /// Visits every tensor that is read, scales and zero points included.
    pub(crate) fn for_each_read(&mut self, mut visit: impl FnMut(&mut Operand)) {
        for operand in self.operands_mut() {
            visit(operand);
            operand.params_mut().for_each(&mut visit);
        }
        self.dst.params_mut().for_each(visit);
    }

    /// Turns constant tensors of equal scales or zero points into one number.
    ///
    /// Exporters write a zero for each channel of symmetric weights, and kernels are faster without them.
    pub(crate) fn fix_uniform_params(&mut self) {
        let fix_both = |operand: &mut Operand| {
            if let Some(Quantization { scale, zero_point }) = &mut operand.quantization {
                fix_if_uniform(scale, |scale| scale as f32);
                // The float zero points of packed weights need not be whole numbers.
                if zero_point.tensor().is_none_or(|tensor| !tensor.dtype().is_float()) {
                    fix_if_uniform(zero_point, |zero| zero as i32);
                }
            }
        };
        self.operands_mut().for_each(fix_both);
        fix_both(&mut self.dst);
    }
}

fn fix_if_uniform<T: Copy>(param: &mut Param<T>, convert: fn(f64) -> T) {
    let only_value = |tensor: &Tensor| {
        let mut values = tensor.values();
        values.next().filter(|&first| values.all(|other| other == first))
    };
    if let Some(value) = param.tensor().and_then(Operand::as_constant).and_then(only_value) {
        *param = Param::Fixed(convert(value));
    }
}
