//! Prints a problem, with attributes only for what differs from the defaults.

use std::fmt::Display;

use super::attributes::LAYOUTS;
use super::chain::{self, name_in};
use super::defaults::{self, Defaults, PLACEHOLDER, Role};
use super::parse::{
    CACHE_USES, COMBINATIONS, EXTREMES, NORMALIZATIONS, PAIRINGS, POOLINGS, QUANT_PARAMETERS, REDUCTIONS,
    default_tables,
};
use super::shape::{Detail, Image, print_dims};
use crate::op::{
    Attention, CachedAttention, Op, Operand, Packing, Param, PostOp, Problem, Source, Taps, Term, Window,
};
use crate::tensor::{TensorDesc, channels_last_order};

pub(super) fn problem(problem: &Problem, detail: Detail) -> String {
    let (op, dst, name) = (problem.op(), problem.dst(), problem.op().ungated().name());
    let src = op.operands()[0].dtype();
    let weights =
        op.ungated().product().map_or(defaults::weights_type(src), |(_, weights, _)| weights.dtype());
    // A result with one channel or one pixel is both NCHW and NHWC. The source then decides the layout.
    let images =
        [dst, op.operands()[0]].into_iter().map(|operand| operand.desc).filter(|desc| desc.rank() == 4);
    let unambiguous = images.into_iter().find(|desc| desc.is_channels_last() != desc.is_row_major());
    let channels_last = unambiguous.map_or(defaults::is_channels_last(name), |desc| desc.is_channels_last());
    let packing =
        op.ungated().product().and_then(|(_, weights, _)| weights.packing).unwrap_or(Packing::BYTES);
    let defaults = Defaults { op: name, src, weights, packing, dst: dst.dtype(), channels_last };

    let mut printer = Printer { defaults, detail, attributes: Vec::new() };
    let layout = |channels_last: bool| LAYOUTS[usize::from(channels_last)].0;
    printer.unless_default("layout", layout(channels_last), layout(defaults::is_channels_last(name)));
    let shape = printer.op(op, dst.dims());
    printer.terms(defaults.terms("arg", problem.post_ops()), problem.post_ops(), dst);
    printer.operand("dst", Role::Result, dst, dst.dims());
    if detail == Detail::Structure && problem.computes_in_integers() {
        // Whether a chain computes in integers depends on its scalars, which a signature hides.
        printer.attribute("arithmetic", "integer");
    }

    let types = if op.has_packed_weights() {
        format!("{src}:{}:{}", op.operands()[1].type_name(), defaults.dst)
    } else if weights != defaults::weights_type(src) {
        format!("{src}:{weights}:{}", defaults.dst)
    } else if defaults::is_product(name)
        || defaults.dst != defaults::result_type(src, problem.post_ops().last())
    {
        format!("{src}:{}", defaults.dst)
    } else {
        src.to_string()
    };
    let gate = if let Op::Gate(gate) = op { Some(gate) } else { None };
    let chain = chain::print(gate, problem.post_ops(), detail);
    let words = match name {
        _ if chain.is_empty() => vec![name.into(), shape, types],
        "pointwise" => vec![chain, shape, types],
        _ => vec![name.into(), shape, types, chain],
    };
    [words, printer.attributes].concat().join(" ")
}

struct Printer {
    defaults: Defaults,
    detail: Detail,
    attributes: Vec<String>,
}

impl Printer {
    fn attribute(&mut self, key: impl Display, value: impl Display) {
        self.attributes.push(format!("{key}={value}"));
    }

    fn unless_default<T: PartialEq + Display>(&mut self, key: impl Display, value: T, default: T) {
        if value != default {
            self.attribute(key, value);
        }
    }

    /// Adds the attribute `kind`, whose default is the first of the `kinds`.
    fn kind<T>(&mut self, kinds: &[(&'static str, T)], kind: &T) {
        self.unless_default("kind", name_in(kinds, kind), kinds[0].0);
    }

    fn float(&mut self, key: impl Display, value: f32, default: f32) {
        self.unless_default(key, self.detail.float(value), self.detail.float(default));
    }

    /// Returns the shape, and adds the attributes of the operation and its operands.
    fn op(&mut self, op: &Op, dst: &[usize]) -> String {
        let (defaults, operands) = (self.defaults, op.operands());
        let shapes =
            |shapes: &[&[usize]]| shapes.iter().map(|dims| print_dims(dims)).collect::<Vec<_>>().join(":");
        let src = operands[0].dims();
        let shape = match op {
            Op::Conv(conv) => self.image(src, dst, conv.window, Some(conv.groups)),
            Op::MatMul(matmul) if op.has_packed_weights() => {
                defaults.packing.block.into_iter().for_each(|block| self.attribute("wei.block", block));
                shapes(&[src, &[src[src.len() - 1], matmul.weights.dims()[1]]])
            }
            Op::MatMul(matmul) => shapes(&[src, matmul.weights.dims()]),
            Op::Attention(attention) => {
                self.attention(attention);
                shapes(&[src, attention.key.dims(), attention.value.dims()])
            }
            Op::CachedAttention(attention) => {
                self.cached_attention(attention);
                shapes(&[src, attention.past_key.dims()])
            }
            Op::Pointwise { .. } => print_dims(dst),
            Op::Gate(gate) => {
                let shape = self.op(&gate.op, src);
                return if defaults.op == "pointwise" { print_dims(dst) } else { shape };
            }
            Op::Pool { kind, window, .. } => {
                self.kind(&POOLINGS, kind);
                self.image(src, dst, *window, None)
            }
            Op::Reduce { kind, .. } => {
                self.kind(&REDUCTIONS, kind);
                shapes(&[src, dst])
            }
            Op::DynamicQuant { kind, .. } => {
                self.kind(&QUANT_PARAMETERS, kind);
                shapes(&[src, dst])
            }
            Op::Softmax { axis, .. } | Op::CumSum { axis, .. } => {
                self.unless_default("axis", *axis, src.len() - 1);
                print_dims(dst)
            }
            Op::Norm { kind, epsilon, .. } => {
                self.kind(&NORMALIZATIONS, kind);
                self.float("epsilon", *epsilon, defaults::EPSILON);
                print_dims(dst)
            }
            Op::Gather { indices, axis, .. } => {
                self.unless_default("axis", *axis, 0);
                self.operand("idx", Role::Indices, indices, indices.dims());
                shapes(&[src, indices.dims()])
            }
            Op::Scatter { indices, updates, axis, combine, .. } => {
                self.kind(&COMBINATIONS, combine);
                self.unless_default("axis", *axis, 0);
                self.operand("idx", Role::Indices, indices, updates.dims());
                self.operand("upd", Role::Source, updates, updates.dims());
                shapes(&[src, updates.dims()])
            }
            Op::TopK { axis, largest, .. } => {
                self.kind(&EXTREMES, largest);
                self.unless_default("axis", *axis, src.len() - 1);
                shapes(&[src, dst])
            }
            Op::Concat { sources, axis } => {
                self.unless_default("axis", *axis, 0);
                for (position, source) in sources.iter().enumerate() {
                    self.operand(&format!("src{position}"), Role::Source, source, source.dims());
                }
                return shapes(&sources.iter().map(Operand::dims).collect::<Vec<_>>());
            }
            Op::Resample { axes, fill, .. } => {
                let tables: Vec<_> = axes.iter().map(|taps| table(taps.as_ref())).collect();
                self.unless_default("taps", tables.join(":"), default_tables(src, dst));
                self.float("fill", *fill, 0.0);
                shapes(&[src, dst])
            }
        };
        let dims = if defaults.op == "pointwise" { dst } else { src };
        self.operand("src", Role::Source, operands[0], dims);
        if let Some((_, weights, bias)) = op.product() {
            self.operand("wei", Role::Weights, weights, weights.dims());
            match bias {
                Some(bias) => self.operand("bias", Role::Bias, bias, bias.dims()),
                None => self.attribute("bias", "none"),
            }
        }
        shape
    }

    /// Adds the attributes of everything but the query, which is printed as `src`.
    fn attention(&mut self, attention: &Attention) {
        let Attention { key, value, scores, probabilities, .. } = attention;
        self.unless_default("scores", chain::print(None, scores, self.detail), String::new());
        self.unless_default("probabilities", chain::print(None, probabilities, self.detail), String::new());
        self.operand("key", Role::Key, key, key.dims());
        self.operand("value", Role::Source, value, value.dims());
        let matrix = attention.matrix().expect("the problem was checked");
        self.terms(self.defaults.masks(attention), scores.iter().chain(probabilities), &matrix.into());
    }

    /// Adds the attributes of everything but the query, which is printed as `src`.
    fn cached_attention(&mut self, attention: &CachedAttention) {
        let CachedAttention { key, value, past_key, past_value, lengths, .. } = attention;
        let [batch, _, capacity, size] = attention.cache_dims();
        self.kind(&CACHE_USES, &attention.appends);
        self.float("scale", attention.scale, defaults::score_scale(size));
        attention.softcap.iter().for_each(|cap| self.attribute("softcap", cap));
        attention.window.iter().for_each(|keys| self.attribute("window", keys));
        if let Some(rotary) = &attention.rotary {
            self.attribute("rotary", name_in(&PAIRINGS, &rotary.interleaved));
            self.operand("cos", Role::Source, &rotary.cos, &[capacity, size / 2]);
            self.operand("sin", Role::Source, &rotary.sin, &[capacity, size / 2]);
            self.operand("pos", Role::Indices, &rotary.positions, &[batch]);
        }
        for (name, each) in
            [("key", key), ("value", value), ("past_key", past_key), ("past_value", past_value)]
        {
            self.operand(name, Role::Source, each, each.dims());
        }
        self.operand("len", Role::Indices, lengths, &[batch]);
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
        let implied = image.implied_pad_after();
        self.unless_default("pad_after", print_dims(&window.pad_after), print_dims(&implied));
        image.to_string()
    }

    /// Adds the attributes of a chain's terms, which have these `names` and roles.
    fn terms<'a>(
        &mut self,
        names: Vec<(String, Role)>,
        chain: impl IntoIterator<Item = &'a PostOp>,
        dst: &Operand,
    ) {
        for ((name, role), term) in names.into_iter().zip(chain.into_iter().flat_map(PostOp::terms)) {
            if let Term::Tensor(operand) = term {
                self.operand(&name, role, operand, dst.dims());
            } else if let Term::Destination(quant) = term {
                let default = defaults::old_quant(dst);
                self.float(format_args!("{name}.scale"), quant.scale, default.scale);
                let [zero, default] = [*quant, default].map(|quant| self.detail.zero_point(quant.zero_point));
                self.unless_default(format_args!("{name}.zp"), zero, default);
            }
        }
    }

    /// The counterpart of [`Attributes::operand`](super::attributes::Attributes::operand).
    fn operand(&mut self, name: &str, role: Role, operand: &Operand, default_dims: &[usize]) {
        let (detail, dtype, dims) = (self.detail, operand.dtype(), operand.dims());
        self.unless_default(format_args!("{name}.type"), dtype, self.defaults.dtype(role));
        self.unless_default(format_args!("{name}.shape"), print_dims(dims), print_dims(default_dims));
        // This fails only if the default scales would pass the limit on sizes. Every attribute is then printed.
        let default = self.defaults.operand(role, dtype, dims).unwrap_or(Operand::new(operand.desc));
        self.stored(name, operand, &default);

        let default_scale = default.quantization.as_ref().map(|quantization| &quantization.scale);
        let (scale, zp) = (format!("{name}.scale"), format!("{name}.zp"));
        if let Some(own) = &operand.quantization {
            let dims = &operand.param_dims();
            if let Some(zero_points) = own.zero_point.tensor() {
                self.unless_default(format_args!("{zp}.type"), zero_points.dtype(), dtype);
            }
            self.parameter(&scale, dims, &own.scale, default_scale, |x| detail.float(x));
            self.parameter(&zp, dims, &own.zero_point, Some(default.zero_point()), |x| detail.zero_point(x));
        } else if default_scale.is_some() {
            self.attribute(scale, "none");
        }
    }

    /// Adds the attributes for a tensor's layout, its alignment, and whether it is a constant.
    fn stored(&mut self, name: &str, operand: &Operand, default: &Operand) {
        let desc = operand.desc;
        if !desc.same_layout(&default.desc) {
            match layout_tag(&desc) {
                Some(tag) => self.attribute(format_args!("{name}.layout"), tag),
                None => self.attribute(format_args!("{name}.strides"), print_dims(desc.strides())),
            }
        }
        self.unless_default(format_args!("{name}.align"), desc.alignment(), default.desc.alignment());
        let data = |operand: &Operand| match operand.source {
            Source::Constant(_) | Source::Input(PLACEHOLDER) => "const",
            Source::Input(_) => "input",
        };
        self.unless_default(format_args!("{name}.data"), data(operand), data(default));
    }

    fn parameter<T: Copy>(
        &mut self,
        key: &str,
        dims: &[usize],
        param: &Param<T>,
        default: Option<&Param<T>>,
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
        self.unless_default(key, spell(param), default.map(spell).unwrap_or_default());
        if let Some(tensor) = param.tensor()
            && let Ok(default) = defaults::parameter(tensor.dtype(), dims, &axes(tensor))
        {
            self.stored(key, tensor, &default);
        }
    }
}

/// The layout tag of a dense tensor. Any other tensor has none, and is printed with its strides.
fn layout_tag(desc: &TensorDesc) -> Option<String> {
    let rank = desc.rank();
    let order = [(0..rank).collect(), channels_last_order(rank).collect(), desc.memory_order()]
        .into_iter()
        .find(|order: &Vec<_>| {
        TensorDesc::dense(desc.dtype(), desc.dims(), order.iter().copied())
            .is_ok_and(|dense| dense.same_layout(desc))
    })?;
    let tag: String = order.iter().map(|&axis| char::from(b'a' + axis as u8)).collect();
    Some(LAYOUTS.iter().find(|(_, meaning)| *meaning == tag).map_or(tag, |(name, _)| (*name).into()))
}

fn table(taps: Option<&Taps>) -> String {
    match taps {
        None => "none".into(),
        Some(Taps { weights: None, .. }) => "index".into(),
        Some(Taps { indices, .. }) => indices.dims()[1].to_string(),
    }
}
