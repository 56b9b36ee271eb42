//! One dispatch, described without a device: its source, its grid and the memory that it is pointed at.

use std::fmt::{Display, Write};
use std::sync::Arc;

use super::target::Target;
use crate::error::{Result, supported};
use crate::op::{Source, Window};
use crate::tensor::{Tensor, TensorDesc};

/// The text of a file in csrc/vulkan.
macro_rules! glsl {
    ($name:literal) => {
        include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/csrc/vulkan/", $name, ".glsl"))
    };
}
pub(super) use glsl;

/// Shaders index with 32 bits, and tiles may overhang by a little.
const MAX_ELEMENTS: usize = (1 << 31) - (1 << 16);

/// Memory that a shader is pointed at.
#[derive(Clone, Debug)]
pub(super) enum Address {
    Input(usize),
    Destination,
    /// At this offset in the workspace.
    Workspace(usize),
    /// It is uploaded when the shader is loaded.
    Constant(Tensor),
    /// The stream's flag. Setting it makes the next wait fail, for an index out of range.
    FaultFlag,
}

impl From<&Source> for Address {
    fn from(source: &Source) -> Self {
        match source {
            Source::Constant(tensor) => Self::Constant(tensor.clone()),
            Source::Input(position) => Self::Input(*position),
        }
    }
}

pub(super) struct Pointer {
    pub address: Address,
    pub bytes: usize,
    pub is_written: bool,
}

pub(super) struct Shader {
    /// What the log and `explain` call it.
    pub implementation: String,
    pub threads: usize,
    pub workgroups: usize,
    /// The size that its subgroups must have, if it uses them.
    pub subgroup_size: Option<usize>,
    pub pointers: Vec<Pointer>,
    /// What its constants were derived from. Other plans share that for as long as it lives.
    pub derived: Option<Arc<dyn Send + Sync>>,
    definitions: String,
    code: String,
}

impl Shader {
    pub fn new(implementation: impl Display, threads: usize, target: &Target) -> Self {
        let mut shader = Self {
            implementation: implementation.to_string(),
            threads,
            workgroups: 0,
            subgroup_size: None,
            pointers: Vec::new(),
            derived: None,
            definitions: String::new(),
            code: String::new(),
        };
        shader.define("KEEPS_SUBNORMALS", u8::from(target.keeps_subnormals));
        shader.define("IS_SOFTWARE", u8::from(target.is_software));
        shader
    }

    /// Defines a macro ahead of all code.
    pub fn define(&mut self, name: &str, value: impl Display) -> &mut Self {
        writeln!(self.definitions, "#define {name} {value}").expect("a string takes any text");
        self
    }

    /// Defines `NAME_Y` and `NAME_X`.
    pub fn define_pair(&mut self, name: &str, [y, x]: [usize; 2]) -> &mut Self {
        self.define(&format!("{name}_Y"), y).define(&format!("{name}_X"), x)
    }

    /// Appends window.glsl, for a window that slides over `src` to give `dst`.
    pub fn window(&mut self, window: &Window, src: &[usize], dst: &[usize]) -> &mut Self {
        self.define_pair("KERNEL", window.kernel).define_pair("STRIDE", window.stride);
        self.define_pair("DILATION", window.dilation).define_pair("PAD", window.pad_before);
        self.define_pair("IMAGE", [src[2], src[3]])
            .define_pair("OUTPUT", [dst[2], dst[3]])
            .append(glsl!("window"))
    }

    pub fn append(&mut self, code: impl Display) -> &mut Self {
        writeln!(self.code, "{code}").expect("a string takes any text");
        self
    }

    /// Points it at a tensor, and gives the expression for that address.
    pub fn point_at(&mut self, address: Address, desc: &TensorDesc, is_written: bool) -> Result<String> {
        let bytes = desc.span_bytes();
        let elements = desc.len().max(bytes / desc.dtype().size());
        supported!(
            elements <= MAX_ELEMENTS,
            "{desc} is too large: a shader indexes fewer than 2^31 elements"
        );
        self.pointers.push(Pointer { address, bytes, is_written });
        Ok(format!("POINTER({})", self.pointers.len() - 1))
    }

    /// The whole compute shader. It holds numbers and type names only, never a name from a model.
    pub fn source(&self) -> String {
        let Self { threads, workgroups, definitions, code, .. } = self;
        let (pointers, common) =
            (self.pointers.len(), [glsl!("prelude"), glsl!("elements"), glsl!("functions")]);
        // A definition may hold a 64-bit literal, which the preprocessor reads only once that extension is enabled.
        format!(
            "#version 460\n#extension GL_EXT_shader_explicit_arithmetic_types : require\n\
             #define THREADS {threads}\n#define WORKGROUPS {workgroups}\n#define POINTERS {pointers}\n\
             {definitions}\n{}\n{code}",
            common.join("\n")
        )
    }
}
