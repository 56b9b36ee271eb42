//! The shapes at which a model is traced, and for which its general kernels are chosen.
//!
//! They do not depend on the first request wherever the model allows that, so that a short first request does not leave
//! the session with kernels that suit only short ones.

use super::request::Request;
use crate::onnx::{Dim, Model};
use crate::tensor::TensorDesc;

/// A length for each symbolic dimension.
#[derive(Clone, Copy)]
pub(super) struct Lengths {
    /// The lengths for the dimensions that are some input's first axis, which is taken to be the batch.
    batch: &'static [usize],
    /// The lengths for the others. Where a list has run out, a dimension keeps its length in the first request.
    others: &'static [usize],
}

/// The pairs to try, in order. Distinct primes keep unrelated lengths from coinciding. The later pairs are for models
/// with a short maximum length, and for those whose other dimensions must be multiples or sums.
pub(super) const TRACED: [[Lengths; 2]; 3] = [
    [
        Lengths { batch: &[7, 11, 13], others: &[127, 131, 137, 139] },
        Lengths { batch: &[5, 3, 17], others: &[67, 71, 73, 79] },
    ],
    [
        Lengths { batch: &[7, 11, 13], others: &[29, 31, 37, 41] },
        Lengths { batch: &[5, 3, 17], others: &[19, 23, 43, 47] },
    ],
    [Lengths { batch: &[7, 11, 13], others: &[] }, Lengths { batch: &[5, 3, 17], others: &[] }],
];

impl Lengths {
    /// Shapes whose alignment or single row can call for another variant of a general kernel.
    pub fn corners(self) -> [Self; 2] {
        let others: &[usize] = if self.others.is_empty() { &[] } else { &[64; 4] };
        [Self { batch: &[1; 3], ..self }, Self { batch: &[8; 3], others }]
    }

    /// `first` with these lengths. The inputs that steer shapes keep their values, and so their own shapes.
    pub fn apply(self, model: &Model, first: &Request) -> Option<Request> {
        let (mut batch, mut others) = (Vec::new(), Vec::new());
        let inputs = || first.data(model.inputs()).filter_map(|input| input.dims.as_deref());
        let leading = inputs().filter_map(<[Dim]>::first).map(|dim| (dim, true));
        for (dim, is_leading) in leading.chain(inputs().flatten().map(|dim| (dim, false))) {
            if matches!(dim, Dim::Symbol(_)) && !batch.contains(&dim) && !others.contains(&dim) {
                if is_leading { &mut batch } else { &mut others }.push(dim);
            }
        }
        let (batch, others) = (batch.into_iter().zip(self.batch), others.into_iter().zip(self.others));
        let mut lengths = Vec::from_iter(batch.chain(others).map(|(dim, &length)| (dim, length)));
        // A decoder refuses a mask that does not cover its past and its new tokens.
        if let Some([total, past, new]) = model.decoder_lengths() {
            let length_of = |wanted: &Dim| lengths.iter().position(|(dim, _)| *dim == wanted);
            if let [Some(total), Some(past), Some(new)] = [total, past, new].map(length_of) {
                lengths[total].1 = lengths[past].1 + lengths[new].1;
            }
        }
        let mut sample = first.clone();
        for (desc, input) in first.data(sample.descs.iter_mut().zip(model.inputs())) {
            let length = |(axis, &own): (usize, &usize)| {
                let declared = input.dims.as_ref().map(|dims| &dims[axis]);
                lengths.iter().find(|(dim, _)| Some(*dim) == declared).map_or(own, |(_, length)| *length)
            };
            *desc =
                TensorDesc::new(desc.dtype(), &Vec::from_iter(desc.dims().iter().enumerate().map(length)))
                    .ok()?;
        }
        Some(sample)
    }
}
