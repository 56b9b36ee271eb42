//! The log that `QFUSE_VERBOSE=1` turns on: a line for each kernel that runs, with oneDNN's fields in their order.

use std::io::Write;
use std::sync::LazyLock;
use std::time::Duration;

use super::Config;
use crate::op::Sequence;

/// Whether each run waits for its kernel and logs it, which work that is being recorded cannot do.
pub(super) fn is_verbose() -> bool {
    static IS_VERBOSE: LazyLock<bool> = LazyLock::new(|| {
        std::env::var_os("QFUSE_VERBOSE").is_some_and(|level| !level.is_empty() && level != "0")
    });
    *IS_VERBOSE
}

pub(super) fn log(device: &str, sequence: &Sequence, implementation: &str, config: &Config, time: Duration) {
    let (problem, op) = (sequence.last(), sequence.last().op());
    let roles = if op.ungated().product().is_some() { &["src", "wei", "bia"][..] } else { &["src"] };
    let operands = roles.iter().cycle().zip(op.operands()).chain([(&"dst", problem.dst())]);
    let types: Vec<_> = operands.map(|(role, operand)| format!("{role}_{}", operand.type_name())).collect();
    let post_ops = problem.post_op_names().join("+");
    let fields = [
        device,
        op.name(),
        implementation,
        "forward_inference",
        &types.join(" "),
        &if post_ops.is_empty() { post_ops } else { format!("attr-post-ops:{post_ops}") },
        &config.to_string(),
        &sequence.to_string(),
        &format!("{:.6}", time.as_secs_f64() * 1e3),
    ];
    let line = format!("qfuse_verbose,exec,{}\n", fields.map(|field| field.replace(',', ";")).join(","));
    // The run has succeeded, whether or not anyone is still reading the log.
    std::io::stderr().write_all(line.as_bytes()).ok();
}
