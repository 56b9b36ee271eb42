//! What a session knows about its model's cache of keys and values.

use super::cache::Cache;
use super::compiler::Compiler;
use crate::error::Result;
use crate::onnx::{CachePort, Input, TokenInputs};

/// A token's plan depends only on the batch size, the capacity and the branches taken, so few are in use at once.
const CACHED_PLANS: usize = 8;

pub(super) struct Decoder {
    /// In the order of the model's inputs.
    pub ports: Vec<CachePort>,
    /// The inputs that the caller gives.
    pub inputs: Vec<Input>,
    /// It is `None` unless the model can append in place.
    pub in_place: Option<InPlace>,
}

/// How single tokens run. Their model takes the decoder's inputs, and then those that `inputs` adds.
pub(super) struct InPlace {
    pub plans: Cache,
    pub inputs: TokenInputs,
    /// For each input of the token's model, whether its value steers a shape.
    pub steers: Vec<bool>,
}

impl Decoder {
    pub fn new(compiler: &Compiler) -> Result<Self> {
        let (model, ports) = (&compiler.model, compiler.model.cache_ports()?);
        let is_given = |(position, _): &(usize, &Input)| ports.iter().all(|port| port.input != *position);
        let inputs =
            model.inputs().iter().enumerate().filter(is_given).map(|(_, input)| input.clone()).collect();
        let in_place = model.in_place(&ports).map(|(model, inputs)| InPlace {
            steers: model.steering_inputs(),
            plans: Cache::new(compiler.planning_each_shape(model), CACHED_PLANS),
            inputs,
        });
        Ok(Self { ports, inputs, in_place })
    }

    /// Puts the caller's inputs and the cache's into the model's order.
    pub fn interleave<T>(
        &self,
        given: impl IntoIterator<Item = T>,
        pasts: impl IntoIterator<Item = T>,
    ) -> Vec<T> {
        let mut all = Vec::from_iter(given);
        self.ports.iter().zip(pasts).for_each(|(port, past)| all.insert(port.input, past));
        all
    }

    /// Whether the model's output at this position stays in the cache.
    pub fn keeps(&self, output: usize) -> bool {
        self.ports.iter().any(|port| port.output == output)
    }
}
