//! The requests, which scripts/peers/session.py makes in the same way.

use std::iter;

use qfuse::onnx::{Dim, Input};
use qfuse::{Buffer, Result, Session, Tensor, TensorDesc, View};

/// A batch and a length.
pub type Shape = (usize, usize);

/// Far below any text model's.
const VOCABULARY: usize = 1000;

/// Batches of 1 to 8 and lengths of 5 to 256, from the MINSTD generator with the seed 1.
pub fn shapes() -> impl Iterator<Item = Shape> {
    let states = iter::successors(Some(1_usize), |state| Some(state * 48_271 % 0x7fff_ffff));
    states.skip(1).map(|state| (1 + state % 8, 5 + state / 8 % 252))
}

/// A tensor for each of a session's inputs.
pub struct Request<T>(pub Vec<(String, T)>);

impl Request<Tensor> {
    /// Tokens of one segment with no padding, or values from 0 to 1.
    pub fn new(session: &Session, (batch, length): Shape) -> Result<Self> {
        let make = |input: &Input| {
            let dims = input.dims.iter().flatten().enumerate().map(|(axis, dim)| match dim {
                Dim::Fixed(fixed) => *fixed,
                Dim::Symbol(_) if axis == 0 => batch,
                Dim::Symbol(_) => length,
            });
            let divisor = if input.dtype.is_float() { VOCABULARY as f64 } else { 1.0 };
            let value = |position: usize| match input.name.as_str() {
                "attention_mask" => 1.0,
                "token_type_ids" => 0.0,
                _ => (position * 7919 % VOCABULARY) as f64 / divisor,
            };
            let desc = TensorDesc::new(input.dtype, &Vec::from_iter(dims))?;
            Ok((input.name.clone(), Tensor::from_values(desc, (0..).map(value))?))
        };
        session.inputs().iter().map(make).collect::<Result<_>>().map(Self)
    }

    pub fn tensors(&self) -> Vec<(&str, &Tensor)> {
        self.0.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect()
    }

    pub fn descs(&self) -> Vec<(&str, TensorDesc)> {
        self.0.iter().map(|(name, tensor)| (name.as_str(), *tensor.desc())).collect()
    }

    /// A copy on the session's device.
    pub fn upload(&self, session: &Session) -> Result<Request<Buffer>> {
        let upload = |(name, tensor): &(String, Tensor)| Ok((name.clone(), session.device().upload(tensor)?));
        self.0.iter().map(upload).collect::<Result<_>>().map(Request)
    }
}

impl Request<Buffer> {
    pub fn views(&self) -> Vec<(&str, View<'_>)> {
        self.0.iter().map(|(name, buffer)| (name.as_str(), buffer.view())).collect()
    }
}

/// A buffer for each description, on the session's device.
pub fn allocate(session: &Session, descs: &[TensorDesc]) -> Result<Vec<Buffer>> {
    descs.iter().map(|desc| session.device().zeros(*desc)).collect()
}
