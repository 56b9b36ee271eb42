//! Local functions, `If`, and the folding of what they and other operators need to know at import.

use qfuse::onnx::{self, Options};
use qfuse::{DType, Tensor};

use crate::operators::assert_gives;
use crate::writer::{Model, Node, branch, function, node};
use crate::{assert_refused, counting, list, run, scalar, tensor};

#[test]
fn functions_nest_and_take_attributes_defaults_and_absent_inputs() {
    let leaky = node("LeakyRelu", "x", "t").reference("alpha", "slope");
    let inner =
        function("Inner", "x low", "y", [leaky, node("Clip", "t low", "y")]).default_float("slope", 0.5);
    let calls =
        [node("local.Inner", "x", "t").reference("slope", "first"), node("local.Inner", "t low", "y")];
    let model = Model::new(18)
        .feed("x", list(&[-80.0_f32, -8.0, 3.0]))
        .constant("low", scalar(-4.0_f32))
        .function(inner)
        .function(function("Outer", "x low", "y x", calls))
        .node(node("local.Outer", "x low", "t same").float("first", 0.25))
        .node(node("Sub", "t same", "y"));
    assert_gives(model, &[3], &[76.0, 7.0, 0.0]);
}

#[test]
fn recursive_and_exploding_functions_are_refused() {
    let model = Model::new(18).feed("x", counting(&[1])).node(node("local.F0", "x", "y"));
    let recursive = function("F0", "x", "y", [node("local.F0", "x", "y")]);
    assert_refused(model.clone().function(recursive).load(), "recursive");

    let level = |depth: usize| {
        let next = format!("local.F{}", depth + 1);
        function(&format!("F{depth}"), "x", "y", [node(&next, "x", "t"), node(&next, "t", "y")])
    };
    let leaf = function("F30", "x", "y", [node("Constant", "", "y").tensor("value", &counting(&[1 << 18]))]);
    assert_refused(
        (0..30).map(level).fold(model.function(leaf), Model::function).load(),
        "calls expand past",
    );
}

fn choice(condition: &str, result: &str, then_nodes: Vec<Node>, else_nodes: Vec<Node>) -> Node {
    node("If", condition, result)
        .graph("then_branch", branch(then_nodes, "r"))
        .graph("else_branch", branch(else_nodes, "r"))
}

/// PyTorch writes `squeeze` like this. The branch that is not taken would fail to import.
#[test]
fn a_branch_is_chosen_by_the_shape() {
    let inner = choice("no", "r", vec![node("Squeeze", "x axis", "r")], vec![node("Neg", "x", "r")]);
    let model = Model::new(17)
        .input("x", DType::F32, "2 n")
        .constant("axis", list(&[1_i64]))
        .node(node("Shape", "x", "length").int("start", 1))
        .node(node("Equal", "length axis", "is_one"))
        .node(choice(
            "is_one",
            "y",
            vec![node("Squeeze", "x axis", "r")],
            vec![node("Not", "yes", "no"), inner],
        ))
        .node(node("Equal", "axis axis", "yes"));
    for (length, expected) in
        [(1, list(&[1.0_f32, 2.0])), (2, tensor(&[2, 2], &[-1.0_f32, -2.0, -3.0, -4.0]))]
    {
        let options = Options { dims: [("n".into(), length)].into(), ..Options::default() };
        let graph = onnx::load_bytes(model.encode(), &options).unwrap();
        assert_eq!(run(&graph, &[counting(&[2, length])]), expected);
    }
}

#[test]
fn a_condition_that_is_an_input_needs_its_value() {
    let model = Model::new(17).feed("x", counting(&[1])).input("flag", DType::Bool, "1");
    let model = model.node(choice("flag", "y", vec![node("Abs", "x", "r")], vec![node("Neg", "x", "r")]));
    assert_refused(model.load(), "must be given when the model is loaded");
}

#[test]
fn batch_norm_statistics_may_come_through_quantizes() {
    let model = Model::new(17)
        .feed("x", tensor(&[1, 2], &[3.0_f32, 5.0]))
        .constant("stored", list(&[4_i8, 8]))
        .constant("half", scalar(0.5_f32))
        .constant("ones", list(&[1.0_f32; 2]))
        .node(node("DequantizeLinear", "stored half", "real"))
        .node(node("QuantizeLinear", "real half", "again"))
        .node(node("DequantizeLinear", "again half", "scale"))
        .node(node("BatchNormalization", "x scale ones ones ones", "y").float("epsilon", 0.0));
    assert_gives(model, &[1, 2], &[5.0, 17.0]);
}

#[test]
fn a_shape_may_come_from_a_product_of_large_constants() {
    let length = 70_000;
    let model = Model::new(17)
        .feed("x", counting(&[6]))
        .constant("row", Tensor::new(&[length], &vec![1.0_f32; length]).unwrap())
        .constant("divisors", list(&[35_000.0_f32, 23_000.0]))
        .node(node("Abs", "row", "column"))
        .node(node("MatMul", "row column", "count"))
        .node(node("Div", "count divisors", "lengths"))
        .node(node("Cast", "lengths", "shape").int("to", 7))
        .node(node("Reshape", "x shape", "y"));
    assert_eq!(model.run(), counting(&[2, 3]));
}
