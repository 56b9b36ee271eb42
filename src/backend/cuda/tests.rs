//! The templates compile, fit and do not spill. This needs NVRTC and no GPU.

use std::sync::Arc;

use rayon::prelude::*;

use super::program::{Address, Hole, Program};
use super::runtime::Nvrtc;
use super::templates::Work;
use super::{Target, templates};
use crate::backend::{Bounds, Config};
use crate::graph::Builder;
use crate::op::{Link, Member, Op, Problem, Sequence, Unary};
use crate::tensor::{DType, TensorDesc};

pub(super) const H100: Target = Target { architecture: 90, multiprocessors: 132, shared_bytes: 227 << 10 };
const A100: Target = Target { architecture: 80, multiprocessors: 108, shared_bytes: 163 << 10 };
const L4: Target = Target { architecture: 89, multiprocessors: 58, shared_bytes: 99 << 10 };
const RTX_5090: Target = Target { architecture: 120, multiprocessors: 170, shared_bytes: 99 << 10 };

/// One problem a line, or a sequence of them joined by `>`. `| TEMPLATE KNOB=VALUE ..` may follow.
/// `range SHAPE TYPE` stands for a dynamic quantization's sequence.
/// `QFUSE_COMPILE_LIST` names another such file.
const PROBLEMS: &str = include_str!("problems.txt");

fn parse(line: &str) -> (Vec<Problem>, Bounds) {
    let (problems, choice) = line.split_once('|').unwrap_or((line, ""));
    let bounds =
        choice.split_whitespace().fold(Bounds::default(), |bounds, word| match word.split_once('=') {
            Some((knob, value)) => bounds.knob(knob, value.parse().unwrap()..=value.parse().unwrap()),
            None => bounds.template(word),
        });
    (problems.split('>').map(|problem| problem.trim().parse().unwrap()).collect(), bounds)
}

/// Each problem reads the result of the one before, as its last input of that type and shape.
/// Linear layers whose sources are alike share one. A norm's result is kept.
fn pipeline(problems: &[Problem]) -> Sequence {
    let mut sequence = Sequence { members: Vec::new(), inputs: Vec::new(), kept: Vec::new() };
    for problem in problems {
        let mut reads: Vec<_> =
            (sequence.inputs.len()..).take(problem.inputs().len()).map(Link::Input).collect();
        sequence.inputs.extend(problem.inputs());
        if let Some(previous) = sequence.members.len().checked_sub(1) {
            let result = sequence.last().dst().desc;
            reads[problem.inputs().iter().rposition(|input| *input == result).unwrap()] =
                Link::Result(previous);
            if problem.op().product().is_some()
                && problem.inputs()[0] == sequence.inputs[0]
                && problem.inputs()[0].rank() == 2
            {
                reads[0] = Link::Input(0);
            }
            sequence.kept.extend(problem.op().product().filter(|_| previous > 0).map(|_| previous));
        }
        sequence.members.push(Member { problem: problem.clone(), reads });
    }
    if matches!(problems[0].op(), Op::Norm { .. }) {
        sequence.kept.push(0);
    }
    sequence
}

/// The choice of a dynamic quantization, for a tensor of this shape and type.
fn range(tensor: &str) -> crate::Result<Sequence> {
    let desc = format!("pointwise {tensor}").parse::<Problem>()?.inputs()[0];
    let mut builder = Builder::new();
    let x = builder.input("x", desc.dtype(), desc.dims())?;
    builder.quantize_dynamically(x)?;
    let (graph, x, low, scale) = (builder.finish()?, Link::Input(0), Link::Result(0), Link::Result(1));
    let members = graph.problems().zip([vec![x], vec![x, low], vec![low, scale]]);
    let members = members.map(|((_, problem), reads)| Member { problem: problem.clone(), reads }).collect();
    Ok(Sequence { members, inputs: vec![desc], kept: vec![1] })
}

fn first_choice(work: &impl Work, target: &Target, bounds: &Bounds) -> crate::Result<(Config, Program)> {
    let config = templates::configurations(work, target, bounds)?.swap_remove(0);
    templates::build(work, target, &config).map(|program| (config, program))
}

fn compile(number: usize, line: &str, target: &Target) -> Result<(), Box<dyn std::error::Error>> {
    let (config, program) = match line.strip_prefix("range ") {
        Some(tensor) => first_choice(&range(tensor)?, target, &Bounds::default())?,
        None => match parse(line) {
            (problems, bounds) if problems.len() == 1 => first_choice(&problems[0], target, &bounds)?,
            (problems, bounds) => first_choice(&pipeline(&problems), target, &bounds)?,
        },
    };
    let compiled = Nvrtc::get()?.compile(&program.source(), target)?;
    if let Some(folder) = std::env::var_os("QFUSE_COMPILE_KEEP") {
        let stem = std::path::Path::new(&folder).join(format!("{number}-sm{}", target.architecture));
        std::fs::write(stem.with_extension("cubin"), &compiled.cubin)?;
        std::fs::write(stem.with_extension("cu"), format!("// {line}\n// {config}\n{}", program.source()))?;
    }
    let is_clean = compiled.log.contains(" 0 bytes stack frame, 0 bytes spill stores")
        && !["warning", "Performance Loss"].iter().any(|complaint| compiled.log.contains(complaint));
    if !is_clean || program.shared_bytes > target.shared_bytes {
        return Err(format!("{config}, {} shared bytes:\n{}", program.shared_bytes, compiled.log).into());
    }
    Ok(())
}

fn compile_all(target: &Target) {
    let list = std::env::var_os("QFUSE_COMPILE_LIST").map(|path| std::fs::read_to_string(path).unwrap());
    let lines =
        list.as_deref().unwrap_or(PROBLEMS).lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    let lines: Vec<_> = lines.filter(|line| target.is_hopper() || !line.contains("wgmma")).collect();
    let failure = |(number, line): (usize, &&str)| {
        compile(number, line, target).err().map(|why| format!("{line}\n{why}"))
    };
    let failures: Vec<_> = lines.par_iter().enumerate().filter_map(failure).collect();
    assert!(
        !lines.is_empty() && failures.is_empty(),
        "{} failed:\n{}",
        failures.len(),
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
        let config = templates::configurations(&layer, &target, &Bounds::default())?.swap_remove(0);
        let packed = |problem: &Problem| {
            let mut holes = templates::build(problem, &target, &config).unwrap().arguments.holes.into_iter();
            holes.find_map(|(_, hole)| {
                if let Hole::Pointer(Address::Packed(packed)) = hole { Some(packed) } else { None }
            })
        };
        let first = packed(&layer).unwrap();
        let is_shared =
            [&shorter, &unshared, &rescaled].map(|other| Arc::ptr_eq(&first, &packed(other).unwrap()));
        assert_eq!(is_shared, [true, false, false]);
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
