//! Rules that a user adds, both correct and faulty.

use qfuse::fuse::{Fuser, Miss, Outcome, Pattern, Rule};
use qfuse::graph::{Computation, NodeRef, Patch, Value};
use qfuse::op::{Op, Unary};

use crate::net::Net;

/// Builds `log(exp(x))`, and gives both values.
fn log_of_exp(net: &mut Net) -> [Value; 2] {
    let x = net.float_input(&[16]);
    let exp = net.name("exp").unary(Unary::Exp, x).unwrap();
    [exp, net.name("log").unary(Unary::Log, exp).unwrap()]
}

fn with_rule(rewrite: impl Fn([NodeRef<'_>; 2]) -> Outcome + Send + Sync + 'static) -> Fuser {
    Fuser::new().rule(Rule::new("mine", [Pattern::unary(Unary::Exp), Pattern::unary(Unary::Log)], rewrite))
}

fn cancel([exp, log]: [NodeRef<'_>; 2]) -> Outcome {
    Ok(Patch::bypass(log, exp.producers().next().ok_or(Miss::Unrelated)?).absorbing(exp))
}

#[test]
fn a_rule_of_ones_own_runs_before_the_built_in_ones() {
    let mut net = Net::new(1);
    let [_, log] = log_of_exp(&mut net);
    let y = net.apply(Unary::Relu, log);
    assert_eq!(net.fuse(&[y]).steps(), ["exp + log + relu > f32"]);
    assert_eq!(net.fuse_with(with_rule(cancel), &[y]).steps(), ["relu > f32"]);
}

#[test]
fn the_driver_declines_for_a_rule_when_a_value_escapes() {
    let mut net = Net::new(2);
    let outputs = log_of_exp(&mut net);
    let fused = net.fuse_with(with_rule(cancel), &outputs);
    assert_eq!(fused.steps(), ["exp > f32", "log > f32"]);
    assert_eq!(
        fused.declined(),
        [r#""log": not fused into "exp", whose result is also an output of the model"#]
    );
    assert_eq!(fused.fused.declined()[0].rule, "mine");
}

#[test]
fn a_rule_that_changes_values_fails_the_check() {
    let mut net = Net::new(3);
    let [_, log] = log_of_exp(&mut net);
    let y = net.apply(Unary::Relu, log);
    let forgets_the_log = with_rule(|[exp, log]| Ok(Patch::bypass(log, exp)));
    for (output, place) in [(y, "node"), (log, "output")] {
        let error = forgets_the_log.fuse(&net.graph(&[output])).unwrap().check(&net.inputs).unwrap_err();
        assert!(error.to_string().starts_with(place), "{error}");
    }
}

#[test]
fn a_rule_that_breaks_the_graph_is_named() {
    let mut net = Net::new(4);
    let [_, log] = log_of_exp(&mut net);
    let y = net.apply(Unary::Relu, log);
    let error = |fuser: Fuser| fuser.verifying_each_rewrite().fuse(&net.graph(&[y])).unwrap_err().to_string();

    let endless = with_rule(|[_, log]| Ok(Patch::replace(log, log.node().clone())));
    assert_eq!(error(endless), r#"rule "mine" never stops rewriting"#);

    let reshapes = with_rule(|[exp, log]| {
        let dst = qfuse::TensorDesc::new(log.dtype(), &[2, 16])?;
        Ok(Patch::recompute(log, Computation::conversion(exp.operand(), dst.into()))?)
    });
    assert_eq!(error(reshapes), r#"rule "mine": it turns f32[16] into f32[2, 16]"#);

    let circular = with_rule(|[_, log]| {
        let src = log.readers().next().ok_or(Miss::Unrelated)?.operand();
        Ok(Patch::recompute(log, Computation::new(Op::Pointwise { src }, Vec::new(), (*log.desc()).into()))?)
    });
    assert_eq!(error(circular), r#"rule "mine": node "log" depends on itself"#);
}
