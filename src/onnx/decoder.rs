//! A decoder's cache of keys and values, among its model's inputs and outputs.

use std::collections::BTreeMap;

use super::concat_cache::{CACHED_TOKENS, SHORTEST_PAST};
use super::in_place::{self, MASK, PASTS, Rewritten, is_microsoft, present_name};
use super::inputs::{self, Dim, Input, Options};
use super::model::Model;
use super::proto;
use crate::error::{Result, ensure, error};
use crate::tensor::{DType, Tensor, TensorDesc};

/// A cache's last two axes are its tokens and their features.
pub(crate) const LENGTH_AXIS_FROM_END: usize = 2;

/// An input that holds past keys or values, and the output that continues it.
pub(crate) struct CachePort {
    /// A position among the model's inputs.
    pub input: usize,
    /// A position among its outputs.
    pub output: usize,
    dtype: DType,
    /// Only the batch size and the length may be symbolic.
    dims: Vec<Dim>,
}

impl CachePort {
    /// Its type and shape, for this many sequences and tokens.
    pub fn desc(&self, batch: usize, length: usize) -> Result<TensorDesc> {
        let dim = |(axis, dim): (usize, &Dim)| match dim {
            _ if axis + LENGTH_AXIS_FROM_END == self.dims.len() => length,
            Dim::Fixed(fixed) => *fixed,
            Dim::Symbol(_) => batch,
        };
        TensorDesc::new(self.dtype, &Vec::from_iter(self.dims.iter().enumerate().map(dim)))
    }
}

/// How the inputs of the model for one token differ from the decoder's own.
pub(crate) struct TokenInputs {
    /// The inputs that it takes padded with zeros to the cache's capacity.
    pub masks: Vec<String>,
    added: Added,
}

/// The inputs that follow the decoder's.
enum Added {
    None,
    /// The outputs of the part of the decoder that chooses between branches by the sequence's length.
    Conditions(Box<Model>),
    /// The number of cached tokens, which a decoder that concatenates takes from its past's shape.
    CachedTokens,
}

impl TokenInputs {
    /// The values of the added inputs, or `None` if this token must take the model as it is written.
    ///
    /// `dims` gives an input's shape as the model is written, with no padding, and `mask` is the caller's.
    pub fn added(
        &self,
        [batch, cached]: [usize; 2],
        mask: Option<&Tensor>,
        dims: impl Fn(&str) -> Option<Vec<usize>>,
    ) -> Option<Vec<Tensor>> {
        match &self.added {
            Added::None => Some(Vec::new()),
            Added::Conditions(model) => {
                let shapes =
                    model.inputs().iter().map(|input| Some((input.name.clone(), dims(&input.name)?)));
                let options = Options { shapes: shapes.collect::<Option<_>>()?, ..Options::default() };
                let graph = model.import(&options).ok()?.graph;
                graph.outputs().iter().map(|port| graph[port.value].as_constant().cloned()).collect()
            }
            Added::CachedTokens => {
                let hides_nothing = mask.is_none_or(|mask| mask.values().all(|value| value == 1.0));
                let lengths = Tensor::new(&[batch], &vec![i32::try_from(cached).ok()?; batch]).ok()?;
                (hides_nothing && cached >= SHORTEST_PAST).then(|| vec![lengths])
            }
        }
    }
}

impl Model {
    /// If its caches leave their head size open, as those of ONNX Runtime's model builder do: the same model with the size
    /// that its `GroupQueryAttention`s need.
    pub(crate) fn with_head_sizes(&self) -> Option<Self> {
        let mut inputs = self.inputs().to_vec();
        for node in self.stored_graph().node.iter().filter(|node| is_microsoft(node, "GroupQueryAttention")) {
            for past in PASTS.iter().filter_map(|&position| node.input.get(position)) {
                let dims =
                    inputs.iter().find(|input| input.name == *past).and_then(|input| input.dims.as_ref());
                let Some(open @ Dim::Symbol(_)) = dims.and_then(|dims| dims.last()).cloned() else {
                    continue;
                };
                let size = self.with_graph(self.stored_graph().clone(), inputs.clone()).head_size(node)?;
                let all = inputs.iter_mut().flat_map(|input| input.dims.iter_mut().flatten());
                all.filter(|dim| **dim == open).for_each(|dim| *dim = Dim::Fixed(size));
            }
        }
        (inputs != self.inputs()).then(|| self.with_graph(self.stored_graph().clone(), inputs))
    }

    /// Imports the model as far as an attention's queries, with each open dimension at 1.
    fn head_size(&self, attention: &proto::Node) -> Option<usize> {
        let count = |name: &str| usize::try_from(attention.int(name)?).ok();
        let packed_heads =
            if attention.input[1].is_empty() { count("kv_num_heads")?.checked_mul(2)? } else { 0 };
        let heads = count("num_heads")?.checked_add(packed_heads)?;
        let graph = self.part(&attention.input[..1]).ok()?.import(&Options::default()).ok()?.graph;
        let features = *graph[graph.outputs()[0].value].dims().last()?;
        // A single feature means that the queries' width is open too.
        features.checked_div(heads).filter(|&size| size > 1 && features.is_multiple_of(heads))
    }

    /// The parts of its cache, of which there must be at least one.
    pub(crate) fn cache_ports(&self) -> Result<Vec<CachePort>> {
        let mut ports = Vec::new();
        for (position, input) in self.inputs().iter().enumerate() {
            let present = present_name(&input.name);
            let Some(output) = self.output_names().position(|name| Some(name) == present.as_deref()) else {
                continue;
            };
            let is_open = |dim: &&Dim| matches!(dim, Dim::Symbol(_));
            let dims = input.dims.clone().filter(|dims| {
                matches!(&dims[..], [leading @ .., Dim::Symbol(_), Dim::Fixed(_)] if leading.iter().filter(is_open).count() <= 1)
            });
            let dims = dims.ok_or_else(|| {
                error!(Unsupported, "the cache {input} must end in an open length and a fixed head size, and have no other open dimension but the batch size")
            })?;
            ports.push(CachePort { input: position, output, dtype: input.dtype, dims });
        }
        ensure!(
            !ports.is_empty(),
            "the model has no cache: no input past_key_values.X has an output present.X"
        );
        Ok(ports)
    }

    /// If it is a decoder with a mask: the mask's length, and the past's and the new tokens', which add up to that.
    pub(crate) fn decoder_lengths(&self) -> Option<[&Dim; 3]> {
        let dims = |is_wanted: &dyn Fn(&str) -> bool| {
            self.inputs().iter().find(|input| is_wanted(&input.name))?.dims.as_ref()
        };
        let total = dims(&|name| name == MASK)?.last()?;
        let past = dims(&|name| present_name(name).is_some())?.iter().nth_back(LENGTH_AXIS_FROM_END - 1)?;
        let new = dims(&|name| name != MASK && present_name(name).is_none())?.get(1)?;
        (total != past && total != new).then_some([total, past, new])
    }

    /// The model for one token that appends to its past inputs in place, if there is one. The pasts' and the masks' length
    /// is the cache's capacity, and the presents are left out. Its import may yet be unsupported.
    pub(crate) fn in_place(&self, ports: &[CachePort]) -> Option<(Self, TokenInputs)> {
        let caches = Vec::from_iter(ports.iter().map(|port| self.inputs()[port.input].name.as_str()));
        let (graph, masks, added, mut inputs);
        if let Some(Rewritten { graph: own, masks: summed, conditions }) =
            in_place::rewrite(self.stored_graph(), &caches)
        {
            let input =
                |info: &proto::ValueInfo| Input { name: info.name.clone(), dtype: DType::Bool, dims: None };
            inputs = Vec::from_iter(own.input[own.input.len() - conditions.len()..].iter().map(input));
            added = match conditions.is_empty() {
                true => Added::None,
                false => Added::Conditions(Box::new(self.part(&conditions).ok()?)),
            };
            (graph, masks) = (own, summed);
        } else {
            ports.iter().all(|port| port.dims.len() == 4).then_some(())?;
            inputs = vec![Input { name: CACHED_TOKENS.into(), dtype: DType::S32, dims: None }];
            masks =
                self.inputs().iter().map(|input| input.name.clone()).filter(|name| name == MASK).collect();
            (graph, added) = (self.stored_graph().clone(), Added::CachedTokens);
        }
        inputs.splice(..0, self.inputs().iter().cloned());
        for mask in inputs.iter_mut().filter(|input| masks.contains(&input.name)) {
            // An exporter may have named the mask's length as it did the tokens'.
            let [_, length @ Dim::Symbol(_)] = &mut mask.dims.as_mut()?[..] else { return None };
            *length = Dim::Symbol(format!("{}.1", mask.name));
        }
        let mut model = self.with_graph(graph, inputs);
        if let Added::CachedTokens = added {
            model.appended = caches.into_iter().map(String::from).collect();
        }
        // One value, such as `num_logits_to_keep`, may steer a shape. Anything larger would need a new plan for each token.
        let is_single = |input: &Input| {
            input.dims.as_ref().is_some_and(|dims| dims.iter().all(|dim| *dim == Dim::Fixed(1)))
        };
        let mut steering = self.inputs().iter().zip(model.steering_inputs()).filter(|&(_, steers)| steers);
        steering.all(|(input, _)| is_single(input)).then_some((model, TokenInputs { masks, added }))
    }

    /// The model that decodes one token after `cached` others, and seeded values for its inputs, to benchmark or verify it.
    ///
    /// It is what [`Session::run_cached`](crate::Session::run_cached) runs. If that appends to the cache in place, its
    /// plan writes to its inputs, and so runs only in a [`Runner`](crate::plan::Runner). `options` may set the batch size.
    pub fn decoding_step(
        &self,
        cached: usize,
        options: &Options,
    ) -> Result<(Self, BTreeMap<String, Tensor>)> {
        if let Some(model) = self.with_head_sizes() {
            return model.decoding_step(cached, options);
        }
        let ports = self.cache_ports()?;
        let as_written = self.seeded_inputs(&ports, cached, cached, options)?;
        let dims = |name: &str| Some(as_written.get(name)?.dims().to_vec());
        let batch = as_written[&self.inputs()[ports[0].input].name].dims()[0];
        if let Some((model, inputs)) = self.in_place(&ports)
            && let Some(added) = inputs.added([batch, cached], as_written.get(MASK), dims)
        {
            let mut values = self.seeded_inputs(&ports, cached, cached.saturating_add(1), options)?;
            let names = model.inputs()[self.inputs().len()..].iter().map(|input| input.name.clone());
            values.extend(names.zip(added));
            let options = Options { values, ..Options::default() };
            if model.appended.is_empty() || model.import(&options).is_ok() {
                return Ok((model, options.values));
            }
        }
        Ok((self.with_graph(self.stored_graph().clone(), self.inputs().to_vec()), as_written))
    }

    /// Seeded inputs for one token after `cached` others, with pasts of `past_length` rows.
    fn seeded_inputs(
        &self,
        ports: &[CachePort],
        cached: usize,
        past_length: usize,
        options: &Options,
    ) -> Result<BTreeMap<String, Tensor>> {
        let (descs, total) = (inputs::bind(self.inputs(), options)?.0, cached.saturating_add(1));
        let value = |(position, (Input { name, .. }, desc)): (usize, (&Input, TensorDesc))| {
            let resized = |from_end: usize, length: usize| {
                let mut dims = desc.dims().to_vec();
                dims.iter_mut().rev().skip(from_end - 1).take(1).for_each(|dim| *dim = length);
                TensorDesc::new(desc.dtype(), &dims)
            };
            let filled = |desc, value: usize| Tensor::from_values(desc, std::iter::repeat(value as f64));
            let is_past = ports.iter().any(|port| port.input == position);
            let tensor = match name.as_str() {
                _ if is_past => Tensor::random(resized(LENGTH_AXIS_FROM_END, past_length)?, position as u64),
                MASK => filled(resized(1, total)?, 1),
                "position_ids" | "cache_position" | "seqlens_k" => filled(desc, cached),
                "total_sequence_length" | "total_seq_len" => filled(desc, total),
                _ if desc.dtype().is_float() => Tensor::random(desc, position as u64),
                _ => filled(desc, 1),
            };
            Ok((name.clone(), tensor?))
        };
        self.inputs().iter().zip(descs).enumerate().map(value).collect()
    }
}
