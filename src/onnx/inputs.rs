//! A model's declared inputs, and the binding of their symbolic dimensions.

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use super::{proto, tensors};
use crate::error::{Error, Result, ensure, error};
use crate::tensor::{DType, Tensor, TensorDesc};

/// Binds a model's dynamic shapes, which must be done at import because a graph's shapes are static.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The lengths of symbolic dimensions, by name. One that nothing binds is 1.
    pub dims: BTreeMap<String, usize>,
    /// The shapes of inputs, by name. They bind the symbolic dimensions in them.
    pub shapes: BTreeMap<String, Vec<usize>>,
    /// The values of inputs, by name. Their shapes count as [`Options::shapes`] do.
    ///
    /// A value is used only if an operator needs it at import, as `Pad` needs its pads. Such an input becomes a
    /// constant and is removed from the graph's inputs. All other inputs remain inputs.
    pub values: BTreeMap<String, Tensor>,
}

/// An input as the model declares it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Input {
    /// Its name.
    pub name: String,
    /// Its element type.
    pub dtype: DType,
    /// Its shape, unless the model does not even give the rank.
    pub dims: Option<Vec<Dim>>,
}

/// The declared length of an axis.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dim {
    /// This length and no other.
    Fixed(usize),
    /// Any length, the same wherever the name appears. Axis 0 of an input `x` is `x.0` if the model gives no name.
    Symbol(String),
}

impl Input {
    pub(crate) fn declared(info: &proto::ValueInfo) -> Result<Self> {
        let tensor = info.value_type.as_ref().and_then(|value_type| value_type.tensor.as_ref());
        let tensor =
            tensor.ok_or_else(|| error!(Unsupported, "values other than tensors are not supported"))?;
        let dim = |(axis, dim): (usize, &proto::Dimension)| match dim.value.map(usize::try_from) {
            Some(Ok(length)) => Dim::Fixed(length),
            // Some exporters write a dynamic length as -1, or name them all "?".
            _ if matches!(dim.param.as_str(), "" | "?") => Dim::Symbol(format!("{}.{axis}", info.name)),
            _ => Dim::Symbol(dim.param.clone()),
        };
        let rank = tensor.shape.as_ref().map_or(0, |shape| shape.dim.len());
        ensure!(rank <= crate::MAX_RANK, "the shape has {rank} axes; the limit is {}", crate::MAX_RANK);
        Ok(Self {
            name: info.name.clone(),
            dtype: tensors::dtype(tensor.elem_type.into())?,
            dims: tensor.shape.as_ref().map(|shape| shape.dim.iter().enumerate().map(dim).collect()),
        })
    }

    fn symbols(&self) -> impl Iterator<Item = &str> {
        self.dims.iter().flatten().filter_map(|dim| match dim {
            Dim::Symbol(name) => Some(name.as_str()),
            Dim::Fixed(_) => None,
        })
    }
}

/// As in `image f32[batch, 3, 224, 224]`.
impl fmt::Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.name.escape_debug(), self.dtype)?;
        let Some(dims) = &self.dims else { return Ok(()) };
        write!(f, "[{}]", dims.iter().map(Dim::to_string).collect::<Vec<_>>().join(", "))
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(length) => length.fmt(f),
            Self::Symbol(name) => name.escape_debug().fmt(f),
        }
    }
}

/// Returns the static shape of each input, and the symbolic dimensions that nothing bound.
pub(super) fn bind(inputs: &[Input], options: &Options) -> Result<(Vec<TensorDesc>, Vec<String>)> {
    refuse_unknown_names(inputs, options)?;
    let mut lengths: BTreeMap<&str, usize> =
        options.dims.iter().map(|(name, &length)| (name.as_str(), length)).collect();
    for input in inputs {
        for shape in given_shapes(input, options) {
            bind_shape(input, shape, &mut lengths)?;
        }
    }

    let mut defaulted = Vec::new();
    for symbol in inputs.iter().flat_map(Input::symbols) {
        lengths.entry(symbol).or_insert_with(|| {
            defaulted.push(symbol.to_owned());
            1
        });
    }
    let length = |dim: &Dim| match dim {
        Dim::Fixed(length) => *length,
        Dim::Symbol(name) => lengths[name.as_str()],
    };
    let desc = |input: &Input| {
        let declared = input.dims.as_ref().map(|dims| dims.iter().map(length).collect());
        let dims: Option<Vec<_>> = declared.or_else(|| Some(given_shapes(input, options).next()?.to_vec()));
        dims.ok_or_else(|| error!(Invalid, "the model declares no shape for it, and none was given"))
            .and_then(|dims| TensorDesc::new(input.dtype, &dims))
            .map_err(|error| error.context(format_args!("input {:?}", input.name)))
    };
    Ok((inputs.iter().map(desc).collect::<Result<_>>()?, defaulted))
}

/// Adds to an error the dimensions that became 1 because nothing bound them.
pub(super) fn blame_defaulted(error: Error, defaulted: &[String]) -> Error {
    let names: Vec<_> = defaulted.iter().map(|name| name.escape_debug().to_string()).collect();
    match names.join(", ") {
        names if names.is_empty() => error,
        names => {
            Error::new(error.kind(), format!("{error}; no length was given for {names}, so 1 was assumed"))
        }
    }
}

fn given_shapes<'a>(input: &Input, options: &'a Options) -> impl Iterator<Item = &'a [usize]> + use<'a> {
    let of_value = options.values.get(&input.name).map(Tensor::dims);
    of_value.into_iter().chain(options.shapes.get(&input.name).map(Vec::as_slice))
}

fn bind_shape<'a>(input: &'a Input, shape: &[usize], lengths: &mut BTreeMap<&'a str, usize>) -> Result<()> {
    let Some(dims) = &input.dims else { return Ok(()) };
    let mismatch = format!("the input has the shape {shape:?}, but the model expects {input}");
    ensure!(dims.len() == shape.len(), "{mismatch}");
    for (dim, &given) in dims.iter().zip(shape) {
        match dim {
            Dim::Fixed(length) => ensure!(*length == given, "{mismatch}"),
            Dim::Symbol(name) => {
                let length = *lengths.entry(name).or_insert(given);
                ensure!(length == given, "{mismatch}, and {dim} is already {length}");
            }
        }
    }
    Ok(())
}

fn refuse_unknown_names(inputs: &[Input], options: &Options) -> Result<()> {
    let names: HashSet<&str> = inputs.iter().map(|input| input.name.as_str()).collect();
    let symbols: HashSet<&str> = inputs.iter().flat_map(Input::symbols).collect();
    let given_inputs = options.shapes.keys().chain(options.values.keys()).map(|name| ("input", name, &names));
    let given_dims = options.dims.keys().map(|name| ("symbolic dimension", name, &symbols));
    let expected = || inputs.iter().map(Input::to_string).collect::<Vec<_>>().join(", ");
    for (what, name, known) in given_inputs.chain(given_dims) {
        ensure!(known.contains(&**name), "there is no {what} {name:?}; the model expects {}", expected());
    }
    Ok(())
}
