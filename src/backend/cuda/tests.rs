//! The templates compile, fit and do not spill. This needs NVRTC and no GPU.

use std::sync::Arc;

use rayon::prelude::*;

use super::program::{Address, Deferred};
use super::runtime::{Nvrtc, Version};
use super::{Target, templates};
use crate::backend::{Bounds, Config, Specialization};
use crate::op::{Link, Member, Op, Operand, Problem, QuantParameter, Quantization, Sequence, Unary};
use crate::tensor::{DType, TensorDesc};

pub(super) const H100: Target =
    Target { ordinal: 0, architecture: 90, multiprocessors: 132, shared_bytes: 227 << 10, has_wgmma: true };
pub(super) const A100: Target =
    Target { ordinal: 0, architecture: 80, multiprocessors: 108, shared_bytes: 163 << 10, has_wgmma: false };
const L4: Target =
    Target { ordinal: 0, architecture: 89, multiprocessors: 58, shared_bytes: 99 << 10, has_wgmma: false };
const RTX_5090: Target =
    Target { ordinal: 0, architecture: 120, multiprocessors: 170, shared_bytes: 99 << 10, has_wgmma: false };

/// One problem a line, or a sequence of them joined by `>`. `| TEMPLATE KNOB=VALUE ..` may follow.
/// Among those words, `general` asks for that [`Specialization`], and `every` for each configuration rather than the first.
/// `range` in the place of a problem stands for the dynamic scale and zero point of the result before it, and `quantize`
/// for those and its rounding.
/// `QFUSE_COMPILE_LIST` names another such file.
const PROBLEMS: &str = include_str!("problems.txt");

fn bounds(choice: &[&str]) -> Bounds {
    choice.iter().fold(Bounds::default(), |bounds, word| match word.split_once('=') {
        Some((knob, value)) => bounds.knob(knob, value.parse().unwrap()..=value.parse().unwrap()),
        None if matches!(*word, "general" | "every") => bounds,
        None => bounds.template(word),
    })
}

/// Each problem reads the result of the one before, as its last input of that type and shape, or else as a shuffle.
/// Linear layers whose sources are alike share one, as does a reduction with the problem after it, and those after a norm
/// read that. A first result is kept if it is a norm's that no gather reads, or has an auxiliary output or a mean, and so is a reduction's.
fn pipeline(problems: &[Problem]) -> Sequence {
    let mut sequence = Sequence { members: Vec::new(), inputs: Vec::new(), kept: Vec::new() };
    for problem in problems {
        let mut reads: Vec<_> =
            (sequence.inputs.len()..).take(problem.inputs().len()).map(Link::Input).collect();
        sequence.inputs.extend(problem.inputs());
        if let Some(previous) = sequence.members.len().checked_sub(1) {
            let result = sequence.last().dst().desc;
            reads[problem.inputs().iter().rposition(|input| *input == result).unwrap_or(0)] =
                Link::Result(previous);
            if problem.op().product().is_some()
                && problem.inputs()[0] == sequence.inputs[0]
                && problem.inputs()[0].rank() == 2
            {
                reads[0] = Link::Input(0);
            }
            if matches!(sequence.last().op(), Op::Reduce { .. }) {
                reads[0] = sequence.members[previous].reads[0];
                sequence.kept.push(previous);
            }
            if problem.op().product().is_some() && matches!(problems[0].op(), Op::Norm { .. }) {
                reads[0] = Link::Result(0);
            } else {
                sequence.kept.extend(problem.op().product().filter(|_| previous > 0).map(|_| previous));
            }
        }
        sequence.members.push(Member { problem: problem.clone(), reads });
    }
    if matches!(
        (problems[0].op(), problems[1].op()),
        (Op::Norm { .. }, _) | (Op::Conv(_), Op::Pointwise { .. } | Op::Reduce { .. })
    ) && sequence.shuffle().is_none()
        && problems[1].op().indices().is_none()
    {
        sequence.kept.insert(0, 0);
    }
    sequence
}

/// The dynamic scale and zero point of a problem's result, and then its rounding if it `quantizes`. A pointwise problem
/// stands for a tensor with no producer.
fn ranged(producer: &Problem, quantizes: bool) -> crate::Result<Sequence> {
    let (src, read, mut sequence) = match producer.op() {
        Op::Pointwise { src } => {
            (src, Link::Input(0), Sequence { inputs: vec![src.desc], ..Sequence::default() })
        }
        _ => (producer.dst(), Link::Result(0), Sequence::of(producer)),
    };
    for kind in [QuantParameter::Scale, QuantParameter::ZeroPoint] {
        let (op, dst) = kind.of(src)?;
        sequence.members.push(Member { problem: Problem::new(op, Vec::new(), dst)?, reads: vec![read] });
    }
    if quantizes {
        let [scale, zero_point] = [2, 1].map(|back| sequence.members.len() - back);
        let param = |member: usize| sequence.members[member].problem.dst().clone();
        let quantization = Quantization { scale: param(scale).into(), zero_point: param(zero_point).into() };
        let dst = Operand::new(src.desc.with_dtype(DType::U8)).quantized(quantization);
        let problem = Problem::new(Op::Pointwise { src: src.clone() }, Vec::new(), dst)?;
        sequence
            .members
            .push(Member { problem, reads: vec![read, Link::Result(scale), Link::Result(zero_point)] });
    }
    Ok(Sequence { kept: (0..sequence.members.len() - 1).collect(), ..sequence })
}

#[test]
fn a_step_that_also_rounds_can_find_what_was_tuned_without_that() -> crate::Result<()> {
    let product: Problem = "linear 64x64:64x64 u8:f16 gelu".parse()?;
    let shorter =
        Vec::from_iter(ranged(&product, true)?.shorter_range_groups().iter().map(Sequence::signature));
    assert_eq!(shorter, [ranged(&product, false)?.signature(), product.signature()]);
    Ok(())
}

/// Each of a line's configurations, with its source and its shared bytes.
pub(super) fn kernels(line: &str, target: &Target) -> crate::Result<Vec<(Config, String, usize)>> {
    let (problems, choice) = line.split_once('|').unwrap_or((line, ""));
    let (texts, choice) =
        (Vec::from_iter(problems.split('>').map(str::trim)), Vec::from_iter(choice.split_whitespace()));
    let sequence = match texts[..] {
        [only] => Sequence::of(&only.parse()?),
        [producer, last @ ("range" | "quantize")] => ranged(&producer.parse()?, last == "quantize")?,
        _ => pipeline(&texts.into_iter().map(str::parse).collect::<Result<Vec<_>, _>>()?),
    };
    let mut configs = templates::configurations(&sequence, target, &bounds(&choice))?;
    configs.truncate(if choice.contains(&"every") { usize::MAX } else { 1 });
    let specialization =
        if choice.contains(&"general") { Specialization::General } else { Specialization::Exact };
    let build = |config: Config| {
        let program = templates::build(&sequence, target, &config.with_specialization(specialization))?;
        Ok(Vec::from_iter(program.launches().map(|each| (config.clone(), each.source(), each.shared_bytes))))
    };
    Ok(configs.into_par_iter().map(build).collect::<crate::Result<Vec<_>>>()?.concat())
}

fn compile(
    nvrtc: &Nvrtc,
    name: &str,
    source: &str,
    target: &Target,
) -> Result<(), Box<dyn std::error::Error>> {
    let compiled = nvrtc.compile(source, target.architecture)?;
    if let Some(folder) = std::env::var_os("QFUSE_COMPILE_KEEP") {
        let stem = std::path::Path::new(&folder).join(format!("{name}-sm{}", target.architecture));
        std::fs::write(stem.with_extension("cubin"), &compiled.cubin)?;
        std::fs::write(stem.with_extension("cu"), source)?;
    }
    let is_clean = compiled.log.contains(" 0 bytes stack frame, 0 bytes spill stores")
        && !["warning", "Performance Loss"].iter().any(|complaint| compiled.log.contains(complaint));
    // Older assemblers allocate registers differently, and the planner passes over a configuration that spills.
    if is_clean || nvrtc.version < Version(13, 0) { Ok(()) } else { Err(compiled.log.into()) }
}

fn compile_all(target: &Target) {
    let nvrtc = Nvrtc::find(target.architecture, Version(i32::MAX, 0)).unwrap();
    let target = &Target { has_wgmma: target.has_wgmma && nvrtc.builds_wgmma(), ..*target };
    let list = std::env::var_os("QFUSE_COMPILE_LIST").map(|path| std::fs::read_to_string(path).unwrap());
    let lines =
        list.as_deref().unwrap_or(PROBLEMS).lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    let mut sources = Vec::new();
    for line in lines.filter(|line| target.has_wgmma || !line.contains("wgmma")) {
        for (config, source, shared_bytes) in
            kernels(line, target).unwrap_or_else(|why| panic!("{line}: {why}"))
        {
            assert!(
                shared_bytes <= target.shared_bytes,
                "{line}: {config} takes {shared_bytes} shared bytes"
            );
            sources.push((format!("// {line}\n// {config}\n"), source));
        }
    }
    let failure = |(number, (heading, source)): (usize, &(String, String))| {
        let outcome = compile(&nvrtc, &number.to_string(), &format!("{heading}{source}"), target);
        outcome.err().map(|why| format!("{heading}{why}"))
    };
    let failures: Vec<_> = sources.par_iter().with_max_len(1).enumerate().filter_map(failure).collect();
    assert!(
        !sources.is_empty() && failures.is_empty(),
        "{} of {} failed:\n{}",
        failures.len(),
        sources.len(),
        failures.join("\n\n")
    );
}

#[test]
fn another_row_count_shares_the_packed_weights() -> crate::Result<()> {
    let layer: Problem = "linear 128x256:256x192 s8:f16".parse()?;
    let Op::MatMul(matmul) = layer.op() else { unreachable!() };
    let mut matmul = matmul.clone();
    matmul.src.desc = TensorDesc::new(DType::S8, &[77, 256])?;
    let shorter =
        Problem::new(Op::MatMul(matmul), Vec::new(), TensorDesc::new(DType::F16, &[77, 192])?.into())?;
    let mut unshared = layer.clone();
    unshared.unshare_constants();
    let rescaled = Problem::new(layer.op().clone(), vec![Unary::Neg.into()], layer.dst().clone())?;
    for target in [H100, A100] {
        let config =
            templates::configurations(&Sequence::of(&layer), &target, &Bounds::default())?.swap_remove(0);
        let packed = |problem: &Problem, ordinal| {
            let target = Target { ordinal, ..target };
            let mut deferred = templates::build(&Sequence::of(problem), &target, &config)
                .unwrap()
                .arguments
                .deferred
                .into_iter();
            deferred.find_map(|(_, value)| {
                if let Deferred::Pointer(Address::Packed(packed)) = value { Some(packed) } else { None }
            })
        };
        let first = packed(&layer, 0).unwrap();
        let is_shared = [(&shorter, 0), (&unshared, 0), (&rescaled, 0), (&layer, 1)]
            .map(|(other, ordinal)| Arc::ptr_eq(&first, &packed(other, ordinal).unwrap()));
        assert_eq!(is_shared, [true, false, false, false]);
    }
    Ok(())
}

#[test]
fn a_general_weight_only_kernel_serves_any_number_of_rows() -> crate::Result<()> {
    for choice in [
        "weight_only tile_m=4 tile_n=16 warps=4 split_k=4 stages=2",
        "weight_only_wgmma tile_m=64 tile_n=64 warpgroups=1 occupancy=1 split_k=2",
    ] {
        let source = |rows: usize| {
            let line = format!("linear {rows}x512:512x40 f16:u4:f16 add wei.block=32 | general {choice}");
            kernels(&line, &H100).map(|mut kernels| kernels.swap_remove(0).1)
        };
        for rows in [2, 37, 4096] {
            assert_eq!(source(rows)?, source(1)?, "{rows} rows on {choice}");
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs NVRTC"]
fn compiles_for_sm_90() {
    compile_all(&H100);
}

#[test]
#[ignore = "needs NVRTC"]
fn compiles_for_sm_80() {
    compile_all(&A100);
}

#[test]
#[ignore = "needs NVRTC"]
fn compiles_for_sm_89() {
    compile_all(&L4);
}

#[test]
#[ignore = "needs NVRTC"]
fn compiles_for_sm_120() {
    compile_all(&RTX_5090);
}
