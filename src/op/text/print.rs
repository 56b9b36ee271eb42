//! From a problem to its shortest text.

use std::fmt::Display;

use super::attributes::LAYOUTS;
use super::chain::{self, name_in};
use super::parse::{NORMALIZATIONS, POOLINGS, REDUCTIONS, Table, usual_tables};
use super::shape::{Image, print_dims};
use super::usual::{self, Family, PENDING, Usual};
use crate::error::Result;
use crate::op::{
    Attention, Normalization, Op, Operand, Param, Pooling, Problem, Reduction, Source, Taps, Term, Window,
};
use crate::tensor::{DType, TensorDesc};

/// How much is said of numbers.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Detail {
    Values,
    /// Nothing of a float, and of a zero point only whether it is 0.
    Structure,
}

impl Detail {
    pub(super) fn float(self, value: f32) -> String {
        match self {
            // `Debug` gives the shortest digits that read back the same, with an exponent where that is shorter.
            Self::Values => format!("{value:?}").trim_end_matches(".0").into(),
            Self::Structure => "_".into(),
        }
    }

    pub(super) fn zero_point(self, value: i32) -> String {
        if self == Self::Values || value == 0 { value.to_string() } else { "_".into() }
    }
}

pub(super) fn problem(problem: &Problem, detail: Detail) -> String {
    let (op, dst, family) = (problem.op(), problem.dst(), Family::of(problem.op()));
    let src = op.operands()[0].dtype();
    let weights = op.ungated().product().map_or(usual::weights_type(src), |(_, weights, _)| weights.dtype());
    // A result with one channel or one pixel has both layouts, and then the source decides.
    let images =
        [dst, op.operands()[0]].into_iter().map(|operand| operand.desc).filter(|desc| desc.rank() == 4);
    let telling = images.into_iter().find(|desc| desc.is_channels_last() != desc.is_row_major());
    let channels_last = telling.map_or(family.is_channels_last(), |desc| desc.is_channels_last());
    let usual = Usual { family, src, weights, dst: dst.dtype(), channels_last };

    let mut printer = Printer { usual, detail, attributes: Vec::new() };
    let layout = |channels_last: bool| LAYOUTS[usize::from(channels_last)].0;
    printer.differing("layout", layout(channels_last), layout(family.is_channels_last()));
    let shape = printer.op(op, dst.dims());
    printer.terms(problem);
    printer.operand("dst", dst, usual.dst, dst.dims(), |dtype, dims| usual.result(dtype, dims));
    if detail == Detail::Structure && problem.computes_in_integers() {
        // The values that are left out have a say in this.
        printer.attribute("arithmetic", "integer");
    }

    let types = if weights != usual::weights_type(src) {
        format!("{src}:{weights}:{}", usual.dst)
    } else if family.is_product() || usual.dst != usual::result_type(src, problem.post_ops().last()) {
        format!("{src}:{}", usual.dst)
    } else {
        src.to_string()
    };
    let gate = if let Op::Gate(gate) = op { Some(gate) } else { None };
    let (name, chain) = (op.ungated().name().to_owned(), chain::print(gate, problem.post_ops(), detail));
    let words = match family {
        _ if chain.is_empty() => vec![name, shape, types],
        Family::Pointwise => vec![chain, shape, types],
        _ => vec![name, shape, types, chain],
    };
    [words, printer.attributes].concat().join(" ")
}

struct Printer {
    usual: Usual,
    detail: Detail,
    attributes: Vec<String>,
}

impl Printer {
    fn attribute(&mut self, key: impl Display, value: impl Display) {
        self.attributes.push(format!("{key}={value}"));
    }

    fn differing<T: PartialEq + Display>(&mut self, key: impl Display, value: T, usual: T) {
        if value != usual {
            self.attribute(key, value);
        }
    }

    /// Gives the shape, and notes the attributes of the operation and its operands.
    fn op(&mut self, op: &Op, dst: &[usize]) -> String {
        let (usual, operands) = (self.usual, op.operands());
        let shapes =
            |shapes: &[&[usize]]| shapes.iter().map(|dims| print_dims(dims)).collect::<Vec<_>>().join(":");
        let src = operands[0].dims();
        let shape = match op {
            Op::Conv(conv) => self.image(src, dst, conv.window, Some(conv.groups)),
            Op::MatMul(matmul) => shapes(&[src, matmul.weights.dims()]),
            Op::Attention(attention) => {
                self.attention(attention);
                shapes(&[src, attention.key.dims(), attention.value.dims()])
            }
            Op::Pointwise { .. } => print_dims(dst),
            Op::Gate(gate) => {
                let shape = self.op(&gate.op, src);
                return if usual.family == Family::Pointwise { print_dims(dst) } else { shape };
            }
            Op::Pool { kind, window, .. } => {
                self.differing("kind", name_in(&POOLINGS, kind), name_in(&POOLINGS, &Pooling::Max));
                self.image(src, dst, *window, None)
            }
            Op::Reduce { kind, .. } => {
                self.differing("kind", name_in(&REDUCTIONS, kind), name_in(&REDUCTIONS, &Reduction::Mean));
                shapes(&[src, dst])
            }
            Op::Softmax { axis, .. } => {
                self.differing("axis", *axis, src.len() - 1);
                print_dims(dst)
            }
            Op::Norm { kind, epsilon, .. } => {
                let [kind, usual] = [*kind, Normalization::Layer].map(|kind| name_in(&NORMALIZATIONS, &kind));
                self.differing("kind", kind, usual);
                self.differing("epsilon", self.detail.float(*epsilon), self.detail.float(usual::EPSILON));
                print_dims(dst)
            }
            Op::Gather { indices, axis, .. } => {
                self.differing("axis", *axis, 0);
                self.operand("idx", indices, DType::S64, indices.dims(), usual::indices);
                shapes(&[src, indices.dims()])
            }
            Op::Concat { sources, axis } => {
                self.differing("axis", *axis, 0);
                for (position, source) in sources.iter().enumerate() {
                    self.source(&format!("src{position}"), source, source.dims());
                }
                return shapes(&sources.iter().map(Operand::dims).collect::<Vec<_>>());
            }
            Op::Resample { axes, fill, .. } => {
                let tables: Vec<_> = axes.iter().map(|taps| table(taps.as_ref())).collect();
                self.differing("taps", print_tables(&tables), print_tables(&usual_tables(src, dst)));
                self.differing("fill", self.detail.float(*fill), self.detail.float(0.0));
                shapes(&[src, dst])
            }
        };
        self.source("src", operands[0], if usual.family == Family::Pointwise { dst } else { src });
        if let Some((_, weights, bias)) = op.product() {
            self.operand("wei", weights, usual.weights, weights.dims(), |dtype, dims| {
                usual.weights(dtype, dims)
            });
            match bias {
                Some(bias) => self.operand("bias", bias, usual.bias_type(), bias.dims(), Usual::bias),
                None => self.attribute("bias", "none"),
            }
        }
        shape
    }

    /// Notes all but the query, which is the source.
    fn attention(&mut self, attention: &Attention) {
        let (usual, Attention { key, value, scores, probabilities, .. }) = (self.usual, attention);
        self.differing("scores", chain::print(None, scores, self.detail), String::new());
        self.differing("probabilities", chain::print(None, probabilities, self.detail), String::new());
        self.operand("key", key, usual.src, key.dims(), |dtype, dims| usual.key(dtype, dims));
        self.source("value", value, value.dims());
        let (matrix, mut masks) = (attention.matrix().expect("the problem was checked"), 0);
        for post_op in scores.iter().chain(probabilities) {
            for (position, term) in post_op.terms().iter().enumerate() {
                let Term::Tensor(mask) = term else { continue };
                let (role, dtype) = (format!("mask{masks}"), usual.mask_type(post_op, position));
                self.operand(&role, mask, dtype, matrix.dims(), |dtype, dims| usual.argument(dtype, dims));
                masks += 1;
            }
        }
    }

    /// A pooling has no `groups`.
    fn image(&mut self, src: &[usize], dst: &[usize], window: Window, groups: Option<usize>) -> String {
        let image = Image {
            groups: groups.unwrap_or(1),
            batch: src[0],
            channels: src[1],
            output_channels: groups.and(Some(dst[1])),
            input: [src[2], src[3]],
            output: [dst[2], dst[3]],
            window,
        };
        self.differing("pad_after", print_dims(&window.pad_after), print_dims(&image.implied_pad_after()));
        image.to_string()
    }

    fn source(&mut self, role: &str, source: &Operand, dims: &[usize]) {
        let usual = self.usual;
        self.operand(role, source, usual.src, dims, |dtype, dims| usual.source(dtype, dims));
    }

    fn terms(&mut self, problem: &Problem) {
        let (usual, detail, dst, mut arguments, mut olds) = (self.usual, self.detail, problem.dst(), 0, 0);
        for post_op in problem.post_ops() {
            for (position, term) in post_op.terms().iter().enumerate() {
                match term {
                    Term::Tensor(operand) => {
                        let (role, dtype) =
                            (format!("arg{arguments}"), usual.argument_type(post_op, position));
                        self.operand(&role, operand, dtype, dst.dims(), |dtype, dims| {
                            usual.argument(dtype, dims)
                        });
                        arguments += 1;
                    }
                    Term::Destination(quant) => {
                        let both = [*quant, usual::old_quant(dst)];
                        let [scale, usual_scale] = both.map(|quant| detail.float(quant.scale));
                        let [zero, usual_zero] = both.map(|quant| detail.zero_point(quant.zero_point));
                        self.differing(format_args!("old{olds}.scale"), scale, usual_scale);
                        self.differing(format_args!("old{olds}.zp"), zero, usual_zero);
                        olds += 1;
                    }
                    _ => {}
                }
            }
        }
    }

    /// The counterpart of [`Attributes::operand`](super::attributes::Attributes::operand).
    fn operand(
        &mut self,
        role: &str,
        operand: &Operand,
        dtype: DType,
        dims: &[usize],
        usual: impl FnOnce(DType, &[usize]) -> Result<Operand>,
    ) {
        self.differing(format_args!("{role}.type"), operand.dtype(), dtype);
        self.differing(format_args!("{role}.shape"), print_dims(operand.dims()), print_dims(dims));
        // Only scales that overflow the limit on sizes can fail, and then the attributes spell everything out.
        let usual = usual(operand.dtype(), operand.dims()).unwrap_or(Operand::new(operand.desc));
        self.stored(role, operand, &usual);

        let (detail, dims, scale_key) = (self.detail, operand.dims(), format!("{role}.scale"));
        match (&operand.quantization, &usual.quantization) {
            (None, None) => return,
            (None, Some(_)) => return self.attribute(scale_key, "none"),
            (Some(_), None) => self.parameter(&scale_key, dims, operand.scale(), None, |x| detail.float(x)),
            _ => self.parameter(&scale_key, dims, operand.scale(), Some(usual.scale()), |x| detail.float(x)),
        }
        let zero_point = |x| detail.zero_point(x);
        self.parameter(
            &format!("{role}.zp"),
            dims,
            operand.zero_point(),
            Some(usual.zero_point()),
            zero_point,
        );
    }

    /// Notes where a tensor's elements are.
    fn stored(&mut self, role: &str, operand: &Operand, usual: &Operand) {
        let desc = operand.desc;
        if !desc.same_layout(&usual.desc) {
            match layout_tag(&desc) {
                Some(tag) => self.attribute(format_args!("{role}.layout"), tag),
                None => self.attribute(format_args!("{role}.strides"), print_dims(desc.strides())),
            }
        }
        self.differing(format_args!("{role}.align"), desc.alignment(), usual.desc.alignment());
        let data = |operand: &Operand| match operand.source {
            Source::Constant(_) | Source::Input(PENDING) => "const",
            Source::Input(_) => "input",
        };
        self.differing(format_args!("{role}.data"), data(operand), data(usual));
    }

    fn parameter<T: Copy>(
        &mut self,
        key: &str,
        dims: &[usize],
        param: &Param<T>,
        usual: Option<&Param<T>>,
        fixed: impl Fn(T) -> String,
    ) {
        let axes =
            |tensor: &Operand| (0..dims.len()).filter(|&axis| tensor.dims()[axis] != 1).collect::<Vec<_>>();
        let spell = |param: &Param<T>| match param {
            Param::Fixed(value) => fixed(*value),
            Param::Tensor(tensor) if tensor.desc.len() == 1 => "per:tensor".into(),
            Param::Tensor(tensor) => {
                axes(tensor).iter().fold("per".into(), |text, axis| format!("{text}:{axis}"))
            }
        };
        self.differing(key, spell(param), usual.map(spell).unwrap_or_default());
        if let Some(tensor) = param.tensor()
            && let Ok(usual) = usual::parameter(tensor.dtype(), dims, &axes(tensor))
        {
            self.stored(key, tensor, &usual);
        }
    }
}

/// The order of the axes in memory, if that is all there is to the layout.
fn layout_tag(desc: &TensorDesc) -> Option<String> {
    let rank = desc.rank();
    let channels_last = (0..rank).filter(|&axis| axis != 1).chain((rank > 1).then_some(1)).collect();
    let order =
        [(0..rank).collect(), channels_last, desc.memory_order()].into_iter().find(|order: &Vec<_>| {
            TensorDesc::dense(desc.dtype(), desc.dims(), order.iter().copied())
                .is_ok_and(|dense| dense.same_layout(desc))
        })?;
    let tag: String = order.iter().map(|&axis| char::from(b'a' + axis as u8)).collect();
    Some(LAYOUTS.iter().find(|(_, meaning)| *meaning == tag).map_or(tag, |(name, _)| (*name).into()))
}

fn table(taps: Option<&Taps>) -> Table {
    match taps {
        None => Table::None,
        Some(Taps { weights: None, .. }) => Table::Index,
        Some(Taps { indices, .. }) => Table::Weighted(indices.dims()[1]),
    }
}

fn print_tables(tables: &[Table]) -> String {
    let words = tables.iter().map(|table| match table {
        Table::None => "none".into(),
        Table::Index => "index".into(),
        Table::Weighted(taps) => taps.to_string(),
    });
    words.collect::<Vec<_>>().join(":")
}
