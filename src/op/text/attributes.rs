//! The `KEY=VALUE` attributes of a text, and how they override the default operands.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::str::FromStr;

use super::chain::named;
use super::defaults::{self, Defaults, PLACEHOLDER, Role};
use super::shape::{number, parse_dims};
use crate::error::{Result, ensure, error};
use crate::op::{Operand, Param, Quantization, Source};
use crate::tensor::{DType, Quant, TensorDesc};

/// Other names for two of oneDNN's layout tags.
pub(super) const LAYOUTS: [(&str, &str); 2] = [("nchw", "abcd"), ("nhwc", "acdb")];

/// The attributes that have not been read yet.
#[derive(Default)]
pub(super) struct Attributes(BTreeMap<String, String>);

impl Attributes {
    pub(super) fn insert(&mut self, key: &str, value: impl Display) -> Result<()> {
        ensure!(self.0.insert(key.into(), value.to_string()).is_none(), "{key} is given twice");
        Ok(())
    }

    /// Consumes and parses an attribute, if it is there.
    pub(super) fn take<T>(&mut self, key: &str, read: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
        let value = self.0.remove(key);
        value.map(|value| read(&value).map_err(|error| error.context(format!("{key}={value}")))).transpose()
    }

    /// Consumes the attribute if its value is `none`, and returns whether it was.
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

    /// Reads the attribute `kind`, whose default is the first of the `kinds`.
    pub(super) fn kind<T: Copy>(&mut self, kinds: &[(&str, T)]) -> Result<T> {
        Ok(self.choice("kind", kinds)?.unwrap_or(kinds[0].1))
    }

    /// Fails if an attribute was never read.
    pub(super) fn finish(self) -> Result<()> {
        let Some(key) = self.0.keys().next() else { return Ok(()) };
        Err(error!(Invalid, "this problem has no attribute {key:?}"))
    }

    /// The default operand for `role` and `dims`, as changed by the attributes that start with `name`.
    pub(super) fn operand(
        &mut self,
        defaults: Defaults,
        name: &str,
        role: Role,
        dims: &[usize],
    ) -> Result<Operand> {
        let dtype = self.take(&format!("{name}.type"), str::parse)?.unwrap_or(defaults.dtype(role));
        let dims = self.take(&format!("{name}.shape"), parse_dims)?.unwrap_or_else(|| dims.to_vec());
        let default = defaults.operand(role, dtype, &dims).map_err(|error| error.context(name))?;
        let mut operand = self.stored(name, default)?;
        if self.take_none(&format!("{name}.scale")) {
            operand.quantization = None;
            return Ok(operand);
        }
        let (dims, zp_type) = (operand.param_dims(), format!("{name}.zp.type"));
        let zp_type = if operand.packing.is_some() { self.take(&zp_type, str::parse)? } else { None };
        let scale = self.parameter(&format!("{name}.scale"), DType::F32, &dims, operand.scale())?;
        let zero_point =
            self.parameter(&format!("{name}.zp"), zp_type.unwrap_or(dtype), &dims, operand.zero_point())?;
        if scale.is_some() || zero_point.is_some() {
            operand.quantization = Some(Quantization {
                scale: scale.unwrap_or_else(|| operand.scale().clone()),
                zero_point: zero_point.unwrap_or_else(|| operand.zero_point().clone()),
            });
        }
        Ok(operand)
    }

    pub(super) fn quant(&mut self, name: &str, default: Quant) -> Result<Quant> {
        Ok(Quant::new(
            self.take(&format!("{name}.scale"), number)?.unwrap_or(default.scale),
            self.take(&format!("{name}.zp"), number)?.unwrap_or(default.zero_point),
        ))
    }

    /// Applies the attributes for a tensor's layout, its alignment, and whether it is a constant.
    fn stored(&mut self, name: &str, default: Operand) -> Result<Operand> {
        let (dtype, dims) = (default.dtype(), default.dims());
        let dense = self.take(&format!("{name}.layout"), |tag| dense_layout(dtype, dims, tag))?;
        let strides = |text: &str| TensorDesc::strided(dtype, dims, &parse_dims(text)?);
        let strided = self.take(&format!("{name}.strides"), strides)?;
        ensure!(dense.is_none() || strided.is_none(), "{name} has both a layout and strides");
        let desc = dense.or(strided).unwrap_or(default.desc);
        let alignment = self.take(&format!("{name}.align"), number)?.unwrap_or(desc.alignment());
        let label = self.choice(&format!("{name}.data"), &[("const", PLACEHOLDER), ("input", 0)])?;
        let source = label.map_or(default.source, Source::Input);
        Ok(Operand { desc: desc.aligned_to(alignment), source, ..default })
    }

    /// The scale or zero point of an operand of the shape `dims`, unless it is fixed and not given.
    fn parameter<T: FromStr<Err: Display> + Copy>(
        &mut self,
        key: &str,
        dtype: DType,
        dims: &[usize],
        default: &Param<T>,
    ) -> Result<Option<Param<T>>> {
        let given = self.take(key, |text| match text.strip_prefix("per:") {
            None => number(text).map(Param::Fixed),
            Some("tensor") => defaults::parameter(dtype, dims, &[]).map(Param::from),
            Some(axes) => {
                let axes = axes.split(':').map(number).collect::<Result<Vec<usize>>>()?;
                ensure!(axes.iter().all(|&axis| axis < dims.len()), "the shape {dims:?} has no such axis");
                defaults::parameter(dtype, dims, &axes).map(Param::from)
            }
        })?;
        match given.as_ref().unwrap_or(default) {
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
