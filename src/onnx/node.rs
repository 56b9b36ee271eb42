//! The interface through which an operator's import function reads its ONNX node and adds to the graph.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use super::external::Folder;
use super::fold::{self, Budget, Evaluator};
use super::proto::{self, AttributeKind};
use super::tensors;
use crate::error::{Result, ensure, error, supported};
use crate::graph::{Builder, Value};
use crate::tensor::{DType, Identity, Tensor, TensorDesc};

/// A node's own name, or its first output's if it has none.
pub(super) fn name(node: &proto::Node) -> &str {
    [&node.name].into_iter().chain(&node.output).find(|name| !name.is_empty()).map_or("", String::as_str)
}

/// Identifies a node in an error message.
pub(crate) fn label(node: &proto::Node) -> String {
    format!("node {:?} ({})", name(node), node.op_type.escape_debug())
}

/// The constants that a model's imports share.
#[derive(Default)]
pub(super) struct Initializers {
    /// By name.
    pub decoded: Mutex<HashMap<String, Tensor>>,
    /// By the name of the value that they were made from and by the recipe, each with that value's identity.
    derived: Mutex<HashMap<(String, String), (Identity, Tensor)>>,
}

/// What the nodes of one import share.
pub(super) struct Context<'a> {
    pub opset: i64,
    pub folder: Folder<'a>,
    pub budget: Budget,
    pub initializers: &'a Initializers,
    pub has_shape_constants: Cell<bool>,
}

impl Context<'_> {
    /// Decodes a tensor of the model, and raises the [`Budget`] in proportion to its size.
    pub fn decode(&self, stored: &proto::Tensor) -> Result<Tensor> {
        let tensor = tensors::decode(stored, &self.folder)?;
        self.budget.earn(tensor.desc().len());
        Ok(tensor)
    }

    /// As [`decode`](Self::decode), but all imports of a model get the same tensor, so that their plans can
    /// share its packed form.
    pub fn initializer(&self, stored: &proto::Tensor) -> Result<Tensor> {
        let mut decoded = self.initializers.decoded.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(tensor) = decoded.get(&stored.name) {
            self.budget.earn(tensor.desc().len());
            return Ok(tensor.clone());
        }
        self.decode(stored).inspect(|tensor| _ = decoded.insert(stored.name.clone(), tensor.clone()))
    }
}

/// A constant that depends on shapes, and the graph input that stands for it.
pub(super) struct Derived {
    /// Its name in the model. A [shape constant](Node::shape_constant) has none.
    pub name: Option<String>,
    pub input: Value,
    pub tensor: Tensor,
}

/// One node that is being imported. It records which operands and attributes were read, so that an unknown one is
/// refused and not silently ignored.
pub(super) struct Node<'a> {
    pub graph: &'a mut Builder,
    pub context: &'a Context<'a>,
    /// Where shape constants are listed, if they are to be inputs.
    derived: Option<&'a mut Vec<Derived>>,
    stored: &'a proto::Node,
    operands: Vec<Option<Value>>,
    operands_read: Cell<usize>,
    attributes_read: Vec<Cell<bool>>,
}

impl<'a> Node<'a> {
    pub fn new(
        stored: &'a proto::Node,
        operands: Vec<Option<Value>>,
        graph: &'a mut Builder,
        derived: Option<&'a mut Vec<Derived>>,
        context: &'a Context<'a>,
    ) -> Self {
        let attributes_read = vec![Cell::new(false); stored.attribute.len()];
        Self { graph, context, derived, stored, operands, operands_read: Cell::new(0), attributes_read }
    }

    /// Fails if the operator's function did not read an attribute or a trailing operand.
    pub fn check_all_read(&self) -> Result<()> {
        let mut attributes = self.stored.attribute.iter().zip(&self.attributes_read);
        // Names that start with two underscores are reserved for tools' own notes.
        if let Some((unread, _)) = attributes.find(|(each, read)| !read.get() && !each.name.starts_with("__"))
        {
            return Err(error!(Unsupported, "the attribute {:?} is not supported", unread.name));
        }
        let taken = self.operands_read.get();
        let surplus = self.operands.iter().skip(taken).any(Option::is_some);
        ensure!(!surplus, "it has {} inputs, but takes {taken}", self.operands.len());
        Ok(())
    }

    pub fn operand_count(&self) -> usize {
        self.operands.len()
    }

    /// The names of the outputs; one that is left out is empty.
    pub fn outputs(&self) -> &'a [String] {
        &self.stored.output
    }

    pub fn optional(&self, position: usize) -> Option<Value> {
        self.operands_read.set(self.operands_read.get().max(position + 1));
        self.operands.get(position).copied().flatten()
    }

    pub fn operand(&self, position: usize) -> Result<Value> {
        self.optional(position).ok_or_else(|| error!(Invalid, "input {position} is missing"))
    }

    /// An operand of an operator that is only defined, or only exact, for floats.
    pub fn floats(&self, position: usize) -> Result<Value> {
        let value = self.operand(position)?;
        supported!(self.dtype(value).is_float(), "the type {} is not supported", self.dtype(value));
        Ok(value)
    }

    /// Every operand, of which there must be at least one.
    pub fn all_operands(&self) -> Result<Vec<Value>> {
        (0..self.operands.len().max(1)).map(|position| self.operand(position)).collect()
    }

    /// The tensor of an operand that must be known at import, unless the operand is left out.
    pub fn known(&self, position: usize) -> Result<Option<Tensor>> {
        let Some(value) = self.optional(position) else { return Ok(None) };
        let name = &self.stored.input[position];
        let tensor = self
            .if_known(value)
            .map_err(|error| error.context(format_args!("computing {name:?} at import")))?;
        tensor.map(Some).ok_or_else(|| error!(Unsupported, "computing {name:?} at run time is not supported"))
    }

    /// The tensor of a value, if it happens to be known at import.
    pub fn if_known(&self, value: Value) -> Result<Option<Tensor>> {
        Evaluator::new(self.graph, &self.context.budget).known(value)
    }

    pub fn required_known(&self, position: usize) -> Result<Tensor> {
        self.known(position)?.ok_or_else(|| error!(Invalid, "input {position} is missing"))
    }

    /// What `make` computes from `given`, a form of the operand at `position`. All imports of a model get the same tensor for
    /// the same `recipe`, so that their plans can share its packed form.
    pub fn derived(
        &self,
        position: usize,
        recipe: String,
        given: &Tensor,
        make: impl FnOnce() -> Result<Tensor>,
    ) -> Result<Tensor> {
        let mut derived = self.context.initializers.derived.lock().unwrap_or_else(PoisonError::into_inner);
        let key = (self.stored.input[position].clone(), recipe);
        match derived.get(&key) {
            Some((source, tensor)) if *source == given.identity() => Ok(tensor.clone()),
            _ => make().inspect(|tensor| _ = derived.insert(key, (given.identity(), tensor.clone()))),
        }
    }

    /// An operand that is one integer, and must be known at import.
    pub fn known_integer(&self, position: usize) -> Result<i64> {
        let tensor = self.required_known(position)?;
        ensure!(tensor.desc().len() == 1, "input {position} is {}, not one value", tensor.desc());
        Ok(tensors::integers(&tensor)?[0])
    }

    /// Adds a constant whose elements depend on the operands' shapes, such as positions or lengths.
    ///
    /// In an import that is [traced](super::trace) it is one more input, so that one compiled graph serves every shape.
    pub fn shape_constant(&mut self, tensor: Tensor) -> Result<Value> {
        self.context.has_shape_constants.set(true);
        let has_activation = self.operands.iter().flatten().any(|&value| self.graph.depends_on_input(value));
        let Some(derived) = self.derived.as_deref_mut().filter(|_| has_activation) else {
            return self.graph.constant(tensor);
        };
        if let Some(same) = derived.iter().find(|each| each.name.is_none() && each.tensor == tensor) {
            return Ok(same.input);
        }
        let input =
            self.graph.input(format!("shape constant {}", derived.len()), tensor.dtype(), tensor.dims())?;
        derived.push(Derived { name: None, input, tensor });
        Ok(input)
    }

    /// Integers that older opsets give as an attribute, and newer ones as an operand.
    pub fn list(&self, name: &str, position: usize) -> Result<Option<Vec<i64>>> {
        match self.known(position)? {
            Some(tensor) => tensors::integers(&tensor).map(Some).map_err(|error| error.context(name)),
            None => Ok(self.ints(name)?.map(<[i64]>::to_vec)),
        }
    }

    pub fn required_list(&self, name: &str, position: usize) -> Result<Vec<i64>> {
        self.list(name, position)?.ok_or_else(|| error!(Invalid, "its {name:?} is missing"))
    }

    pub fn desc(&self, value: Value) -> TensorDesc {
        *self.graph.node(value).expect("an import has only one graph").desc()
    }

    pub fn dtype(&self, value: Value) -> DType {
        self.desc(value).dtype()
    }

    pub fn dims(&self, value: Value) -> Vec<usize> {
        self.desc(value).dims().to_vec()
    }

    /// The shape of a value that must have `RANK` axes.
    pub fn dims_of_rank<const RANK: usize>(&self, value: Value) -> Result<[usize; RANK]> {
        self.dims(value)
            .try_into()
            .map_err(|dims| error!(Invalid, "the shape {dims:?} must have {RANK} axes"))
    }

    pub fn rank(&self, value: Value) -> usize {
        self.desc(value).rank()
    }

    /// The only element of a value, if it is a constant that has just one.
    pub fn scalar(&self, value: Value) -> Option<f64> {
        let tensor = self.graph.node(value).ok()?.as_constant()?;
        tensor.values().next().filter(|_| tensor.desc().len() == 1)
    }

    /// Fails unless the values have one type, since ONNX has no implicit conversions.
    pub fn check_same_type(&self, values: impl IntoIterator<Item = Value>) -> Result<()> {
        let mut dtypes = values.into_iter().map(|value| self.dtype(value));
        let Some(first) = dtypes.next() else { return Ok(()) };
        let other = dtypes.find(|&dtype| dtype != first).unwrap_or(first);
        ensure!(other == first, "its inputs must have one type, but are {first} and {other}");
        Ok(())
    }

    /// Replaces a value that was just added by a constant, if it is small and depends on no input.
    pub fn fold(&mut self, value: Value) -> Result<Value> {
        fold::value(self.graph, value, &self.context.budget)
    }

    /// Accepts attributes that make no difference to what qfuse computes.
    pub fn ignore(&self, names: &[&str]) {
        names.iter().for_each(|name| _ = self.find(name));
    }

    pub fn int(&self, name: &str) -> Result<Option<i64>> {
        Ok(self.attribute(name, AttributeKind::Int)?.map(|attribute| attribute.int))
    }

    pub fn required_int(&self, name: &str) -> Result<i64> {
        self.int(name)?.ok_or_else(|| error!(Invalid, "the attribute {name:?} is missing"))
    }

    /// A boolean attribute whose default is false.
    pub fn flag(&self, name: &str) -> Result<bool> {
        Ok(self.int(name)?.is_some_and(|value| value != 0))
    }

    pub fn ints(&self, name: &str) -> Result<Option<&'a [i64]>> {
        Ok(self.attribute(name, AttributeKind::Ints)?.map(|attribute| attribute.ints.as_slice()))
    }

    pub fn optional_float(&self, name: &str) -> Result<Option<f32>> {
        Ok(self.attribute(name, AttributeKind::Float)?.map(|attribute| attribute.float))
    }

    pub fn float(&self, name: &str, default: f32) -> Result<f32> {
        Ok(self.optional_float(name)?.unwrap_or(default))
    }

    /// Looks a string attribute up in `choices`, whose first entry is the default.
    pub fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<T> {
        let Some(attribute) = self.attribute(name, AttributeKind::String)? else { return Ok(choices[0].1) };
        let text = String::from_utf8_lossy(&attribute.string);
        let chosen = choices.iter().find(|(choice, _)| *choice == text).map(|&(_, meaning)| meaning);
        chosen.ok_or_else(|| error!(Unsupported, "the {name} {text:?} is not supported"))
    }

    /// The attribute `axis`, counted from the front of `value`.
    pub fn axis(&self, value: Value, default: i64) -> Result<usize> {
        axis(self.int("axis")?.unwrap_or(default), self.rank(value))
    }

    pub fn attribute(&self, name: &str, kind: AttributeKind) -> Result<Option<&'a proto::Attribute>> {
        let found = self.find(name);
        ensure!(
            found.is_none_or(|found| found.kind == kind as i32),
            "the attribute {name:?} is not {kind:?}"
        );
        Ok(found)
    }

    fn find(&self, name: &str) -> Option<&'a proto::Attribute> {
        let position = self.stored.attribute.iter().position(|attribute| attribute.name == name)?;
        self.attributes_read[position].set(true);
        Some(&self.stored.attribute[position])
    }
}

/// An axis counted from the front, where a negative one counts from the back.
pub(super) fn axis(axis: i64, rank: usize) -> Result<usize> {
    let from_front = usize::try_from(if axis < 0 { axis + rank as i64 } else { axis }).ok();
    from_front.filter(|&at| at < rank).ok_or_else(|| error!(Invalid, "there is no axis {axis} among {rank}"))
}

/// Distinct axes counted from the front, or all of them if none are listed.
pub(super) fn axes(listed: Option<&[i64]>, rank: usize) -> Result<Vec<usize>> {
    let Some(listed) = listed else { return Ok((0..rank).collect()) };
    let mut axes = Vec::new();
    for &each in listed {
        let each = axis(each, rank)?;
        ensure!(!axes.contains(&each), "axis {each} is listed twice");
        axes.push(each);
    }
    Ok(axes)
}
