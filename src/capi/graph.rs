//! Building and loading graphs.

use std::ffi::{CStr, OsStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::sync::Mutex;

use self::qfuse_view::*;
use super::boundary::{
    Growable, create, destroy, host_bytes, list, lock, meaning, out, read, reference, text,
};
use super::operation::{qfuse_operand, qfuse_operation, qfuse_value};
use super::reader::Reader;
use super::status::{guard, qfuse_status};
use super::tensor::qfuse_tensor;
use crate::error::{Result, ensure, error};
use crate::graph::{Builder, Computation, Graph, Value, ViewOp};
use crate::onnx;

/// Another way to index a value, and the numbers that it takes.
#[derive(Clone, Copy)]
#[repr(C)]
pub enum qfuse_view {
    /// The new shape.
    QFUSE_RESHAPE = 1,
    /// For each axis of the result, the source's.
    QFUSE_TRANSPOSE = 2,
    /// The axis, the first position, the number of positions, and the step.
    QFUSE_SLICE = 3,
    /// The shape to broadcast to.
    QFUSE_EXPAND = 4,
}

/// An ONNX model, in a file or in memory.
#[repr(C)]
pub struct qfuse_model {
    pub struct_size: usize,
    /// Null for a model in memory, which cannot have external data.
    pub path: *const c_char,
    pub data: *const c_void,
    pub bytes: usize,
    /// Symbolic dimensions, such as "batch". Those that are not named are 1. A session takes none.
    pub dim_names: *const *const c_char,
    pub dim_lengths: *const usize,
    pub dim_count: usize,
}

// SAFETY: it starts with its size, and holds numbers and pointers.
unsafe impl Growable for qfuse_model {}

impl qfuse_model {
    pub(super) unsafe fn open(&self) -> Result<onnx::Model> {
        ensure!(self.path.is_null() != self.data.is_null(), "a model has either a path or data");
        match self.path.is_null() {
            true => onnx::Model::from_bytes((*host_bytes(self.data, self.bytes)?).to_vec()),
            false => onnx::Model::open(OsStr::from_bytes(CStr::from_ptr(self.path).to_bytes())),
        }
    }
}

/// A network as an exporter writes it, before fusion. Its shapes are static, and its values row-major.
pub struct qfuse_graph(Origin);

enum Origin {
    Built(Mutex<Building>),
    Loaded(Graph),
}

#[derive(Default)]
struct Building {
    builder: Builder,
    /// A `qfuse_value` counts these from 1.
    values: Vec<Value>,
}

impl Building {
    fn value(&self, value: qfuse_value) -> Result<Value> {
        let known = self.values.get((value as usize).wrapping_sub(1)).copied();
        known.ok_or_else(|| error!(Invalid, "the graph has no value {value}"))
    }
}

impl qfuse_graph {
    fn building(&self) -> Result<&Mutex<Building>> {
        match &self.0 {
            Origin::Built(building) => Ok(building),
            Origin::Loaded(_) => Err(error!(Invalid, "a loaded graph cannot be added to")),
        }
    }

    /// The graph as it stands.
    pub(super) fn to_graph(&self) -> Result<Graph> {
        match &self.0 {
            Origin::Built(building) => lock(building).builder.clone().finish(),
            Origin::Loaded(graph) => Ok(graph.clone()),
        }
    }
}

/// The body of a call that adds a value.
unsafe fn add(
    graph: *mut qfuse_graph,
    value: *mut qfuse_value,
    make: impl FnOnce(&mut Building) -> Result<Value>,
) -> qfuse_status {
    guard(|| {
        let (mut building, value) = (lock(reference("graph", graph)?.building()?), out("value", value)?);
        let made = make(&mut building)?;
        building.values.push(made);
        value.write(building.values.len() as qfuse_value);
        Ok(())
    })
}

/// Makes an empty graph.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qfuse_graph_create(graph: *mut *mut qfuse_graph) -> qfuse_status {
    create("graph", graph, || Ok(qfuse_graph(Origin::Built(Mutex::default()))))
}

/// Imports a model. Nothing can be added to its graph.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qfuse_graph_load(
    model: *const qfuse_model,
    graph: *mut *mut qfuse_graph,
) -> qfuse_status {
    create("graph", graph, || {
        let model @ qfuse_model { dim_names, dim_lengths, dim_count, .. } = read("model", model)?;
        let dims =
            list("dim_names", dim_names, dim_count)?.iter().zip(list("dim_lengths", dim_lengths, dim_count)?);
        let dims = dims.map(|(&name, &length)| Ok((text("a dimension's name", name)?.to_owned(), length)));
        let options = onnx::Options { dims: dims.collect::<Result<_>>()?, ..Default::default() };
        Ok(qfuse_graph(Origin::Loaded(model.open()?.import(&options)?.graph)))
    })
}

/// Adds a row-major tensor that each run is given.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qfuse_graph_input(
    graph: *mut qfuse_graph,
    name: *const c_char,
    tensor: *const qfuse_tensor,
    value: *mut qfuse_value,
) -> qfuse_status {
    add(graph, value, |building| {
        let (name, desc) = (text("name", name)?, reference("tensor", tensor)?.desc()?);
        ensure!(desc.is_row_major(), "input {name:?} is {desc}; transpose a row-major one instead");
        building.builder.input(name, desc.dtype(), desc.dims())
    })
}

/// Adds an operation, whose result is row-major. `name`, which may be null, names it in errors and in `steps`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qfuse_graph_operation(
    graph: *mut qfuse_graph,
    name: *const c_char,
    operation: *const qfuse_operation,
    value: *mut qfuse_value,
) -> qfuse_status {
    add(graph, value, |building| {
        let name = if name.is_null() { "" } else { text("name", name)? };
        let variable = &|operand: &qfuse_operand| building.builder.operand(building.value(operand.value)?);
        let Computation { op, post_ops, dst } = Reader { variable }.operation(operation)?;
        building.builder.name(name).compute(op, post_ops, dst)
    })
}

/// Adds a view of `source`, which computes nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qfuse_graph_view(
    graph: *mut qfuse_graph,
    source: qfuse_value,
    view: MaybeUninit<qfuse_view>,
    numbers: *const usize,
    count: usize,
    value: *mut qfuse_value,
) -> qfuse_status {
    add(graph, value, |building| {
        let (source, numbers) = (building.value(source)?, list("numbers", numbers, count)?);
        let views = [QFUSE_RESHAPE, QFUSE_TRANSPOSE, QFUSE_SLICE, QFUSE_EXPAND].map(|view| (view, view));
        let view = match (meaning("view", view, &views)?, numbers) {
            (QFUSE_RESHAPE, dims) => ViewOp::Reshape(dims.to_vec()),
            (QFUSE_TRANSPOSE, order) => ViewOp::Transpose(order.to_vec()),
            (QFUSE_EXPAND, dims) => ViewOp::Expand(dims.to_vec()),
            (QFUSE_SLICE, &[axis, start, len, step]) => ViewOp::Slice { axis, start, len, step },
            (QFUSE_SLICE, _) => return Err(error!(Invalid, "a slice takes 4 numbers, not {count}")),
        };
        building.builder.name("").view(source, view)
    })
}

/// Makes a value one of the graph's results.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qfuse_graph_output(
    graph: *mut qfuse_graph,
    name: *const c_char,
    value: qfuse_value,
) -> qfuse_status {
    guard(|| {
        let mut building = lock(reference("graph", graph)?.building()?);
        let value = building.value(value)?;
        building.builder.output(text("name", name)?, value)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qfuse_graph_destroy(graph: *mut qfuse_graph) {
    destroy(graph);
}
