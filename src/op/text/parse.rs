//! Parses a problem's text. Constants stay placeholders, so nothing large is allocated here.

use super::attributes::Attributes;
use super::chain::{self, GateSteps, named};
use super::defaults::{self, Defaults, Role};
use super::shape::{Image, number, parse_dims};
use crate::error::{Error, Result, ensure, error};
use crate::op::check::concat_dims;
use crate::op::{
    Attention, Binary, CachedAttention, Conv, Gate, MAX_OPERANDS, MAX_POST_OPS, MatMul, Normalization, Op,
    Operand, Packing, Pooling, PostOp, QuantParameter, Reduction, Rotary, Term, Window, gather_dims,
};
use crate::tensor::DType;

const OPS: &str = "conv, linear, attention, cached_attention, pointwise, pool, softmax, dynamic_quant, reduce, norm, gather, \
    scatter, cumsum, topk, concat, resample";

pub(super) const POOLINGS: [(&str, Pooling); 3] = [
    ("max", Pooling::Max),
    ("average", Pooling::Average),
    ("average_with_padding", Pooling::AverageWithPadding),
];

pub(super) const REDUCTIONS: [(&str, Reduction); 5] = [
    ("mean", Reduction::Mean),
    ("sum", Reduction::Sum),
    ("max", Reduction::Max),
    ("min", Reduction::Min),
    ("absmax", Reduction::AbsMax),
];

pub(super) const QUANT_PARAMETERS: [(&str, QuantParameter); 2] =
    [("scale", QuantParameter::Scale), ("zero_point", QuantParameter::ZeroPoint)];

pub(super) const NORMALIZATIONS: [(&str, Normalization); 2] =
    [("layer", Normalization::Layer), ("rms", Normalization::Rms)];

pub(super) const COMBINATIONS: [(&str, Option<Binary>); 5] = [
    ("replace", None),
    ("add", Some(Binary::Add)),
    ("mul", Some(Binary::Mul)),
    ("min", Some(Binary::Min)),
    ("max", Some(Binary::Max)),
];

/// Whether a `topk` finds the largest.
pub(super) const EXTREMES: [(&str, bool); 2] = [("largest", true), ("smallest", false)];

/// Whether a rotary embedding is interleaved.
pub(super) const PAIRINGS: [(&str, bool); 2] = [("halves", false), ("interleaved", true)];

/// Whether a `cached_attention` appends.
pub(super) const CACHE_USES: [(&str, bool); 2] = [("read", false), ("append", true)];

/// The parts of a problem, without the data of its constants.
pub(super) struct Parsed {
    pub op: Op,
    pub post_ops: Vec<PostOp>,
    pub dst: Operand,
    /// The kind of table for each axis of a resampling.
    pub tables: Vec<Table>,
}

/// The kind of [`Taps`](crate::op::Taps) that an axis has.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Table {
    None,
    Index,
    Weighted(usize),
}

pub(super) fn problem(text: &str) -> Result<Parsed> {
    let (mut words, mut attributes) = (Vec::new(), Attributes::default());
    for word in text.split_whitespace() {
        ensure!(word != ">", "this is a sequence; give its problems one by one");
        match word.split_once('=') {
            Some((key, value)) => attributes.insert(key, value)?,
            None => words.push(word),
        }
    }
    let [head, shape, types, ref chains @ ..] = words[..] else {
        return Err(error!(
            Invalid,
            "a problem is an op, a shape and types, as in \"linear 8x64:64x32 s8:f32\""
        ));
    };
    ensure!(chains.len() <= 1, "unexpected {:?}; post-ops are joined by +", chains[1]);

    let (name, (gate, mut post_ops)) = match OPS.split(", ").find(|&name| name == head) {
        Some(name) => (name, chains.first().map_or(Ok((None, Vec::new())), |text| chain::parse_gated(text))?),
        None => {
            let not_known = |error: Error| error.context(format!("not one of {OPS}, nor a chain"));
            let (gate, mut post_ops) = chain::parse_gated(head).map_err(not_known)?;
            for text in chains {
                post_ops.extend(chain::parse(text)?);
            }
            ("pointwise", (gate, post_ops))
        }
    };
    let steps = post_ops.len();
    ensure!(steps <= MAX_POST_OPS, "the chain has {steps} post-ops; the limit is {MAX_POST_OPS}");

    let channels_last = attributes.choice("layout", &[("nchw", false), ("nhwc", true)])?;
    let channels_last = channels_last.unwrap_or(defaults::is_channels_last(name));
    let ([src, weights, dst], bits) = parse_types(types, name, post_ops.last())?;
    let packing =
        Packing { bits, block: if name == "linear" { attributes.take("wei.block", number)? } else { None } };
    ensure!(packing == Packing::BYTES || weights.is_int8(), "weights of {weights} have no blocks");
    let defaults = Defaults { op: name, src, weights, packing, dst, channels_last };
    let mut parser = Parser { attributes, defaults, tables: Vec::new() };
    let shaped = match gate {
        Some(steps) => parser.gate(name, shape, steps),
        None => parser.op(name, shape),
    };
    let (op, dims) = shaped.map_err(|error| error.context(format!("{name} {shape}")))?;
    let dst = parser.operand("dst", Role::Result, &dims)?;
    parser.terms(defaults.terms("arg", &post_ops), &mut post_ops, &dst)?;
    parser.attributes.finish()?;
    Ok(Parsed { op, post_ops, dst, tables: parser.tables })
}

/// The types of the source, the weights and the result, and the bits of a quantized weight.
fn parse_types(text: &str, op: &str, last: Option<&PostOp>) -> Result<([DType; 3], usize)> {
    if let [src, weights, dst] = text.split(':').collect::<Vec<_>>()[..]
        && let Some(bytes) = named(&defaults::NIBBLES, weights)
    {
        ensure!(op == "linear", "only the weights of a linear layer can be {weights}");
        return Ok(([src.parse()?, bytes, dst.parse()?], 4));
    }
    match text.split(':').map(str::parse).collect::<Result<Vec<DType>>>()?[..] {
        [src] => Ok(([src, defaults::weights_type(src), defaults::result_type(src, last)], 8)),
        [src, dst] => Ok(([src, defaults::weights_type(src), dst], 8)),
        [src, weights, dst] if defaults::is_product(op) => Ok(([src, weights, dst], 8)),
        _ => {
            Err(error!(Invalid, "the types {text:?} are not SRC, SRC:DST or, for a product, SRC:WEIGHTS:DST"))
        }
    }
}

fn two_shapes(text: &str) -> Result<(Vec<usize>, Vec<usize>)> {
    let (first, second) =
        text.split_once(':').ok_or_else(|| error!(Invalid, "it takes two shapes, joined by :"))?;
    Ok((parse_dims(first)?, parse_dims(second)?))
}

struct Parser {
    attributes: Attributes,
    defaults: Defaults,
    tables: Vec<Table>,
}

/// An operation and the shape of its result.
type Shaped = (Op, Vec<usize>);

impl Parser {
    fn op(&mut self, name: &str, shape: &str) -> Result<Shaped> {
        match name {
            "conv" => self.conv(shape),
            "linear" => self.linear(shape),
            "attention" => self.attention(shape),
            "cached_attention" => self.cached_attention(shape),
            "pool" => self.pool(shape),
            "concat" => self.concat(shape),
            "resample" => self.resample(shape),
            "reduce" => {
                let (src, dst) = two_shapes(shape)?;
                let kind = self.attributes.kind(&REDUCTIONS)?;
                Ok((Op::Reduce { src: self.source(&src)?, kind }, dst))
            }
            "dynamic_quant" => {
                let ((src, dst), kind) = (two_shapes(shape)?, self.attributes.kind(&QUANT_PARAMETERS)?);
                Ok((Op::DynamicQuant { src: self.source(&src)?, kind }, dst))
            }
            "gather" => self.gather(shape),
            "scatter" => self.scatter(shape),
            "cumsum" => {
                let dims = parse_dims(shape)?;
                Ok((Op::CumSum { src: self.source(&dims)?, axis: self.axis_or_last(&dims)? }, dims))
            }
            "topk" => {
                let (src, dst) = two_shapes(shape)?;
                let (axis, largest) = (self.axis_or_last(&src)?, self.attributes.kind(&EXTREMES)?);
                Ok((Op::TopK { src: self.source(&src)?, axis, largest }, dst))
            }
            "norm" => {
                let dims = parse_dims(shape)?;
                let kind = self.attributes.kind(&NORMALIZATIONS)?;
                let epsilon = self.attributes.take("epsilon", number)?.unwrap_or(defaults::EPSILON);
                Ok((Op::Norm { src: self.source(&dims)?, kind, epsilon }, dims))
            }
            "softmax" => {
                let dims = parse_dims(shape)?;
                let axis = self.axis_or_last(&dims)?;
                Ok((Op::Softmax { src: self.source(&dims)?, axis }, dims))
            }
            _ => {
                let dims = parse_dims(shape)?;
                Ok((Op::Pointwise { src: self.source(&dims)? }, dims))
            }
        }
    }

    /// A pointwise gate's `shape` is its result's, whose rows are half the source's. A product's is its operands'.
    fn gate(&mut self, name: &str, shape: &str, (rounding, activation): GateSteps) -> Result<Shaped> {
        let op = if name == "pointwise" {
            let mut dims = parse_dims(shape)?;
            dims.iter_mut().rev().take(1).for_each(|columns| *columns = columns.saturating_mul(2));
            Op::Pointwise { src: self.source(&dims)? }
        } else {
            self.op(name, shape)?.0
        };
        let gate = Gate { op: Box::new(op), rounding, activation };
        let dims = gate.result_dims()?;
        Ok((Op::Gate(gate), dims))
    }

    fn operand(&mut self, name: &str, role: Role, dims: &[usize]) -> Result<Operand> {
        self.attributes.operand(self.defaults, name, role, dims)
    }

    fn axis_or_last(&mut self, dims: &[usize]) -> Result<usize> {
        Ok(self.attributes.take("axis", number)?.unwrap_or(dims.len().saturating_sub(1)))
    }

    fn source(&mut self, dims: &[usize]) -> Result<Operand> {
        self.operand("src", Role::Source, dims)
    }

    fn weights_and_bias(&mut self, dims: &[usize], outputs: usize) -> Result<(Operand, Option<Operand>)> {
        let (weights, has_bias) =
            (self.operand("wei", Role::Weights, dims)?, !self.attributes.take_none("bias"));
        Ok((weights, has_bias.then(|| self.operand("bias", Role::Bias, &[outputs])).transpose()?))
    }

    /// The source and the window.
    fn image(&mut self, image: &Image) -> Result<(Operand, Window)> {
        let pair =
            |text: &str| parse_dims(text)?.try_into().map_err(|_| error!(Invalid, "it must be BOTTOMxRIGHT"));
        let pad_after = self.attributes.take("pad_after", pair)?.unwrap_or(image.window.pad_after);
        let src = self.source(&[image.batch, image.channels, image.input[0], image.input[1]])?;
        Ok((src, Window { pad_after, ..image.window }))
    }

    fn conv(&mut self, shape: &str) -> Result<Shaped> {
        let image @ Image { groups, batch, channels, output: [rows, columns], .. } = shape.parse()?;
        let outputs = image.output_channels.ok_or_else(|| error!(Invalid, "oc is missing"))?;
        ensure!(groups > 0 && channels % groups == 0, "{channels} channels do not make {groups} groups");
        let (src, window) = self.image(&image)?;
        let dims = [outputs, channels / groups, window.kernel[0], window.kernel[1]];
        let (weights, bias) = self.weights_and_bias(&dims, outputs)?;
        Ok((Op::Conv(Conv { src, weights, bias, window, groups }), vec![batch, outputs, rows, columns]))
    }

    fn linear(&mut self, shape: &str) -> Result<Shaped> {
        let (src, mut weights) = two_shapes(shape)?;
        if let (packing @ Packing { bits: 4, .. }, Some(depth)) = (self.defaults.packing, weights.first_mut())
        {
            ensure!(src.last() == Some(depth), "the source {src:?} does not have {depth} features");
            *depth = packing.bytes(*depth);
        }
        let (weights, bias) = self.weights_and_bias(&weights, weights.last().copied().unwrap_or(1))?;
        let matmul = MatMul { src: self.source(&src)?, weights, bias };
        let dims = matmul.result_dims()?;
        Ok((Op::MatMul(matmul), dims))
    }

    fn attention(&mut self, shapes: &str) -> Result<Shaped> {
        let shapes = shapes.split(':').map(parse_dims).collect::<Result<Vec<_>>>()?;
        let [query, key, value] = &shapes[..] else {
            return Err(error!(Invalid, "it takes three shapes, joined by :"));
        };
        let mut attention = Attention {
            query: self.source(query)?,
            key: self.operand("key", Role::Key, key)?,
            value: self.operand("value", Role::Source, value)?,
            scores: self.attributes.take("scores", chain::parse)?.unwrap_or_default(),
            probabilities: self.attributes.take("probabilities", chain::parse)?.unwrap_or_default(),
        };
        let (matrix, dims) = (attention.matrix()?, attention.result_dims()?);
        let names = self.defaults.masks(&attention);
        let chains = attention.scores.iter_mut().chain(&mut attention.probabilities);
        self.terms(names, chains, &matrix.into())?;
        Ok((Op::Attention(attention), dims))
    }

    fn cached_attention(&mut self, shapes: &str) -> Result<Shaped> {
        let (query, cache) = two_shapes(shapes)?;
        let &[batch, shared, capacity, size] = &cache[..] else {
            return Err(error!(Invalid, "the cache {cache:?} must have 4 axes"));
        };
        let mut rotary = None;
        if let Some(interleaved) = self.attributes.choice("rotary", &PAIRINGS)? {
            rotary = Some(Rotary {
                cos: self.operand("cos", Role::Source, &[capacity, size / 2])?,
                sin: self.operand("sin", Role::Source, &[capacity, size / 2])?,
                positions: self.operand("pos", Role::Indices, &[batch])?,
                interleaved,
            });
        }
        let attention = CachedAttention {
            query: self.source(&query)?,
            key: self.operand("key", Role::Source, &[batch, shared, size])?,
            value: self.operand("value", Role::Source, &[batch, shared, size])?,
            past_key: self.operand("past_key", Role::Source, &cache)?,
            past_value: self.operand("past_value", Role::Source, &cache)?,
            lengths: self.operand("len", Role::Indices, &[batch])?,
            rotary,
            scale: self.attributes.take("scale", number)?.unwrap_or(defaults::score_scale(size)),
            softcap: self.attributes.take("softcap", number)?,
            window: self.attributes.take("window", number)?,
            appends: self.attributes.kind(&CACHE_USES)?,
        };
        Ok((Op::CachedAttention(Box::new(attention)), query))
    }

    fn pool(&mut self, shape: &str) -> Result<Shaped> {
        let image @ Image { batch, channels, output: [rows, columns], .. } = shape.parse()?;
        ensure!(image.groups == 1 && image.output_channels.is_none(), "a pooling has no g and no oc");
        let (src, window) = self.image(&image)?;
        let kind = self.attributes.kind(&POOLINGS)?;
        Ok((Op::Pool { src, kind, window }, vec![batch, channels, rows, columns]))
    }

    fn gather(&mut self, shape: &str) -> Result<Shaped> {
        let (src, indices) = two_shapes(shape)?;
        let src = self.source(&src)?;
        let indices = self.operand("idx", Role::Indices, &indices)?;
        let axis = self.attributes.take("axis", number)?.unwrap_or(0);
        let dims = gather_dims(&src, &indices, axis)?;
        Ok((Op::Gather { src, indices, axis }, dims))
    }

    fn scatter(&mut self, shapes: &str) -> Result<Shaped> {
        let (dims, updates) = two_shapes(shapes)?;
        let scatter = Op::Scatter {
            src: self.source(&dims)?,
            indices: self.operand("idx", Role::Indices, &updates)?,
            updates: self.operand("upd", Role::Source, &updates)?,
            axis: self.attributes.take("axis", number)?.unwrap_or(0),
            combine: self.attributes.kind(&COMBINATIONS)?,
        };
        Ok((scatter, dims))
    }

    fn concat(&mut self, shapes: &str) -> Result<Shaped> {
        let count = shapes.split(':').count();
        ensure!(count <= MAX_OPERANDS, "it reads {count} tensors; the limit is {MAX_OPERANDS}");
        let source = |(at, shape)| self.operand(&format!("src{at}"), Role::Source, &parse_dims(shape)?);
        let sources = shapes.split(':').enumerate().map(source).collect::<Result<Vec<_>>>()?;
        let axis = self.attributes.take("axis", number)?.unwrap_or(0);
        let dims = concat_dims(&sources, axis)?;
        Ok((Op::Concat { sources, axis }, dims))
    }

    /// The tables stay empty here. `random` makes them along with the other constants.
    fn resample(&mut self, shape: &str) -> Result<Shaped> {
        let (src, dst) = two_shapes(shape)?;
        let table = |word: &str| match word {
            "none" => Ok(Table::None),
            "index" => Ok(Table::Index),
            taps => number(taps).map(Table::Weighted),
        };
        let tables = |text: &str| text.split(':').filter(|_| !text.is_empty()).map(table).collect();
        self.tables =
            self.attributes.take("taps", tables)?.map_or_else(|| tables(&default_tables(&src, &dst)), Ok)?;
        ensure!(
            src.len() == dst.len() && self.tables.len() == dst.len(),
            "the shapes and the taps differ in rank"
        );
        let fill = self.attributes.take("fill", number)?.unwrap_or(0.0);
        Ok((Op::Resample { src: self.source(&src)?, axes: Vec::new(), fill }, dst))
    }

    /// Fills in the placeholders among a chain's terms, which have these `names` and roles.
    fn terms<'a>(
        &mut self,
        names: Vec<(String, Role)>,
        chain: impl IntoIterator<Item = &'a mut PostOp>,
        dst: &Operand,
    ) -> Result<()> {
        for ((name, role), term) in names.into_iter().zip(chain.into_iter().flat_map(PostOp::terms_mut)) {
            match term {
                Term::Tensor(operand) => **operand = self.operand(&name, role, dst.dims())?,
                Term::Destination(quant) => {
                    *quant = self.attributes.quant(&name, defaults::old_quant(dst))?
                }
                _ => {}
            }
        }
        Ok(())
    }
}

/// The default of the attribute `taps`: an axis whose length changes has a table of indices.
pub(super) fn default_tables(src: &[usize], dst: &[usize]) -> String {
    Vec::from_iter(src.iter().zip(dst).map(|(from, to)| if from == to { "none" } else { "index" })).join(":")
}
