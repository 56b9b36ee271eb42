//! The inputs of one run, checked against the model's declarations.

use crate::error::{Result, ensure, error};
use crate::onnx::{self, Input, Model};
use crate::tensor::{Tensor, TensorDesc};

/// All that the choice of kernels depends on.
#[derive(Clone, PartialEq)]
pub(super) struct Request {
    /// The type and shape of each of the model's inputs, in the model's order.
    pub descs: Vec<TensorDesc>,
    /// For each input, its value if that steers a shape.
    pub values: Vec<Option<Tensor>>,
}

impl Request {
    /// The inputs that the compiled graph takes, which are those that steer no shape.
    pub fn data<T>(&self, inputs: impl IntoIterator<Item = T>) -> impl Iterator<Item = T> {
        inputs.into_iter().zip(&self.values).filter(|(_, value)| value.is_none()).map(|(input, _)| input)
    }

    pub fn import_options(&self, model: &Model) -> onnx::Options {
        let mut options = onnx::Options::default();
        for ((input, desc), value) in model.inputs().iter().zip(&self.descs).zip(&self.values) {
            options.shapes.insert(input.name.clone(), desc.dims().to_vec());
            options.values.extend(value.clone().map(|value| (input.name.clone(), value)));
        }
        options
    }
}

/// Puts named inputs into the model's order.
pub(super) fn in_order<'a, T>(declared: &[Input], given: &'a [(&str, T)]) -> Result<Vec<&'a T>> {
    let expected = || Vec::from_iter(declared.iter().map(Input::to_string)).join(", ");
    let mut ordered = vec![None; declared.len()];
    for (name, value) in given {
        let position = declared.iter().position(|input| input.name == *name);
        let position = position
            .ok_or_else(|| error!(Invalid, "there is no input {name:?}; the model expects {}", expected()))?;
        ensure!(ordered[position].replace(value).is_none(), "the input {name:?} is given twice");
    }
    let present = |(value, input): (Option<_>, &Input)| {
        value.ok_or_else(|| {
            error!(Invalid, "the input {:?} is missing; the model expects {}", input.name, expected())
        })
    };
    ordered.into_iter().zip(declared).map(present).collect()
}

/// The row-major form of an input's description, if it has the declared type.
pub(super) fn checked(declared: &Input, given: &TensorDesc) -> Result<TensorDesc> {
    let (name, dtype) = (&declared.name, given.dtype());
    ensure!(
        dtype == declared.dtype,
        "the input {name:?} has the type {dtype}, but the model expects {declared}"
    );
    TensorDesc::new(dtype, given.dims())
}
