//! csrc/vulkan/cached_attention.glsl.

use super::candidate::Candidate;
use crate::backend::Space;
use crate::backend::vulkan::printer::literal;
use crate::backend::vulkan::shader::{Address, Shader, glsl};
use crate::backend::vulkan::target::Target;
use crate::codegen::Arithmetic;
use crate::error::Result;
use crate::op::{CachedAttention, Operand};
use crate::tensor::{DType, TensorDesc};

/// Every device allows a workgroup this many.
const THREADS: usize = 128;

pub(super) fn candidate<'a>(op: &'a CachedAttention, dst: &'a Operand, target: &'a Target) -> Candidate<'a> {
    Candidate::new(Space::new("cached_attention", []), |_| 0.0, move |[]: [u32; 0]| build(op, dst, target))
}

fn build(op: &CachedAttention, dst: &Operand, target: &Target) -> Result<Shader> {
    let ([batch, shared, capacity, size], rotary) = (op.cache_dims(), op.rotary.as_ref());
    let (mut shader, cache) = (Shader::new("cached_attention", THREADS, target), op.past_key.dtype());
    let real = |value: f32| literal(Arithmetic::Real, value.into());
    shader.workgroups = batch * shared * op.group();
    shader.define("SIZE", size).define("HEADS", shared * op.group()).define("GROUP", op.group());
    shader.define("CAPACITY", capacity).define("WINDOW", op.window.unwrap_or(capacity).min(capacity));
    shader.define("ANGLES", rotary.map_or(0, |rotary| rotary.cos.dims()[1]));
    shader.define("TABLE_ROWS", rotary.map_or(1, |rotary| rotary.cos.dims()[0]));
    shader.define("INTERLEAVED", rotary.is_some_and(|rotary| rotary.interleaved));
    shader.define("APPENDS", u8::from(op.appends)).define("SCALE", real(op.scale));
    shader.define("AS_CACHED(x)", format_args!("decode_{cache}(uvec4(encode_{cache}(x)), 0)"));
    if let Some(cap) = op.softcap {
        shader.define("SOFTCAP", real(cap));
    }
    let flag = shader.point_at(Address::FaultFlag, &TensorDesc::new(DType::S32, &[])?, true)?;
    shader.define("FAULT_FLAG", flag);

    let tables = rotary
        .into_iter()
        .flat_map(|it| [("cosine", &it.cos), ("sine", &it.sin), ("positions", &it.positions)]);
    let token = [("query", &op.query), ("key", &op.key), ("value", &op.value), ("lengths", &op.lengths)];
    for (name, operand) in tables.chain(token) {
        define_access(&mut shader, name, (&operand.source).into(), &operand.desc, false)?;
    }
    for (name, operand) in [("past_key", &op.past_key), ("past_value", &op.past_value)] {
        define_access(&mut shader, name, (&operand.source).into(), &operand.desc, op.appends)?;
    }
    define_access(&mut shader, "result", Address::Destination, &dst.desc, true)?;
    shader.append(glsl!("cached_attention"));
    Ok(shader)
}

/// Defines `name(i0, i1, ..)`, which loads an element, and for a tensor that is written `store_name(i0, i1, .., x)`.
fn define_access(
    shader: &mut Shader,
    name: &str,
    start: Address,
    desc: &TensorDesc,
    is_written: bool,
) -> Result<()> {
    let (start, dtype, bytes) =
        (shader.point_at(start, desc, is_written)?, desc.dtype(), desc.dtype().size());
    let index = Vec::from_iter((0..desc.rank()).map(|axis| format!("uint i{axis}"))).join(", ");
    let terms = desc.axes().enumerate().filter(|(_, (dim, _))| *dim > 1);
    let offset = String::from_iter(terms.map(|(axis, (_, stride))| format!(" + i{axis} * {stride}u")));
    let address = format!("{start} + uint64_t(0u{offset}) * {bytes}ul");
    let number = if dtype.is_float() { "float" } else { "int64_t" };
    shader.append(format_args!(
        "{number} {name}({index}) {{ return {number}(decode_{dtype}(load{bytes}({address}), 0)); }}"
    ));
    if is_written {
        shader.append(format_args!(
            "void store_{name}({index}, float x) {{ store{bytes}({address}, uvec4(encode_{dtype}(x))); }}"
        ));
    }
    Ok(())
}
