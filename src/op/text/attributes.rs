//! `KEY=VALUE` words, and the operands that they make of the usual ones.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::str::FromStr;

use super::chain::named;
use super::shape::{number, parse_dims};
use super::usual::{self, PENDING};
use crate::error::{Result, ensure, error};
use crate::op::{Operand, Param, Quantization, Source};
use crate::tensor::{DType, Quant, TensorDesc};

/// Names of orders of axes, beside oneDNN's tags.
pub(super) const LAYOUTS: [(&str, &str); 2] = [("nchw", "abcd"), ("nhwc", "acdb")];

/// The attributes that have not been read yet.
#[derive(Default)]
pub(super) struct Attributes(BTreeMap<String, String>);

impl Attributes {
    pub(super) fn insert(&mut self, key: &str, value: impl Display) -> Result<()> {
        ensure!(self.0.insert(key.into(), value.to_string()).is_none(), "{key} is given twice");
        Ok(())
    }

    /// Reads an attribute, if it is there.
    pub(super) fn take<T>(&mut self, key: &str, read: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
        let value = self.0.remove(key);
        value.map(|value| read(&value).map_err(|error| error.context(format!("{key}={value}")))).transpose()
    }

    /// Whether the attribute is `none`, which reads it.
    pub(super) fn take_none(&mut self, key: &str) -> bool {
        self.0.get(key).is_some_and(|value| value == "none") && self.0.remove(key).is_some()
    }

    /// Reads an attribute that is one of a few words.
    pub(super) fn choice<T: Copy>(&mut self, key: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
        self.take(key, |word| {
            named(choices, word).ok_or_else(|| {
                let names: Vec<_> = choices.iter().map(|choice| choice.0).collect();
                error!(Invalid, "it must be one of {}", names.join(", "))
            })
        })
    }

    pub(super) fn finish(self) -> Result<()> {
        self.0
            .keys()
            .next()
            .map_or(Ok(()), |key| Err(error!(Invalid, "this problem has no attribute {key:?}")))
    }

    /// The operand called `role`, whose type and shape are `dtype` and `dims` unless attributes say otherwise.
    pub(super) fn operand(
        &mut self,
        role: &str,
        dtype: DType,
        dims: &[usize],
        usual: impl FnOnce(DType, &[usize]) -> Result<Operand>,
    ) -> Result<Operand> {
        let dtype = self.take(&format!("{role}.type"), str::parse)?.unwrap_or(dtype);
        let dims = self.take(&format!("{role}.shape"), parse_dims)?.unwrap_or_else(|| dims.to_vec());
        let mut operand = self.stored(role, usual(dtype, &dims).map_err(|error| error.context(role))?)?;
        if self.take_none(&format!("{role}.scale")) {
            operand.quantization = None;
            return Ok(operand);
        }
        let scale = self.parameter(&format!("{role}.scale"), DType::F32, &dims, operand.scale())?;
        let zero_point = self.parameter(&format!("{role}.zp"), dtype, &dims, operand.zero_point())?;
        if scale.is_some() || zero_point.is_some() {
            operand.quantization = Some(Quantization {
                scale: scale.unwrap_or_else(|| operand.scale().clone()),
                zero_point: zero_point.unwrap_or_else(|| operand.zero_point().clone()),
            });
        }
        Ok(operand)
    }

    pub(super) fn quant(&mut self, role: &str, usual: Quant) -> Result<Quant> {
        Ok(Quant::new(
            self.take(&format!("{role}.scale"), number)?.unwrap_or(usual.scale),
            self.take(&format!("{role}.zp"), number)?.unwrap_or(usual.zero_point),
        ))
    }

    /// Applies the attributes that say where a tensor's elements are.
    fn stored(&mut self, role: &str, usual: Operand) -> Result<Operand> {
        let (dtype, dims) = (usual.dtype(), usual.dims());
        let dense = self.take(&format!("{role}.layout"), |tag| dense_layout(dtype, dims, tag))?;
        let strides = |text: &str| TensorDesc::strided(dtype, dims, &parse_dims(text)?);
        let strided = self.take(&format!("{role}.strides"), strides)?;
        ensure!(dense.is_none() || strided.is_none(), "{role} has both a layout and strides");
        let desc = dense.or(strided).unwrap_or(usual.desc);
        let alignment = self.take(&format!("{role}.align"), number)?.unwrap_or(desc.alignment());
        let label = self.choice(&format!("{role}.data"), &[("const", PENDING), ("input", 0)])?;
        let source = label.map_or(usual.source, Source::Input);
        Ok(Operand { desc: desc.aligned_to(alignment), source, quantization: usual.quantization })
    }

    /// The scale or zero point of an operand of the shape `dims`, unless it is fixed and not given.
    fn parameter<T: FromStr<Err: Display> + Copy>(
        &mut self,
        key: &str,
        dtype: DType,
        dims: &[usize],
        usual: &Param<T>,
    ) -> Result<Option<Param<T>>> {
        let given = self.take(key, |text| match text.strip_prefix("per:") {
            None => number(text).map(Param::Fixed),
            Some("tensor") => usual::parameter(dtype, dims, &[]).map(Param::from),
            Some(axes) => {
                let axes = axes.split(':').map(number).collect::<Result<Vec<usize>>>()?;
                ensure!(axes.iter().all(|&axis| axis < dims.len()), "the shape {dims:?} has no such axis");
                usual::parameter(dtype, dims, &axes).map(Param::from)
            }
        })?;
        match given.as_ref().unwrap_or(usual) {
            Param::Fixed(_) => Ok(given),
            Param::Tensor(tensor) => Ok(Some(self.stored(key, Operand::clone(tensor))?.into())),
        }
    }
}

/// A tag names the axes `a`, `b`, `c` and so on, and lists them as they lie in memory, the slowest first.
fn dense_layout(dtype: DType, dims: &[usize], tag: &str) -> Result<TensorDesc> {
    let tag = named(&LAYOUTS, tag).unwrap_or(tag);
    let order: Vec<usize> = tag.bytes().map(|letter| letter.wrapping_sub(b'a').into()).collect();
    ensure!(
        order.len() == dims.len() && (0..dims.len()).all(|axis| order.contains(&axis)),
        "it is not an order of the {} axes of {dims:?}, such as \"nhwc\" or \"ba\"",
        dims.len()
    );
    TensorDesc::dense(dtype, dims, order.into_iter())
}
